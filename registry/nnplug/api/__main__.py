"""`python -m nnplug.api`: for those who change the contract, in a checkout of nnplug."""

import click

from nnplug.versioning.release import faults, release, update
from nnplug_spec import Error


@click.command()
@click.argument("action", type=click.Choice(["check", "update", "release"]))
def main(action: str) -> None:
    """Check the snapshots, rewrite the unreleased one, or release it for good."""
    try:
        if action == "update":
            click.echo(f"Wrote {update()}")
        elif action == "release":
            click.echo(f"Released {release()}")
        elif found := list(faults()):
            raise Error("\n".join(found))
    except Error as error:
        raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
