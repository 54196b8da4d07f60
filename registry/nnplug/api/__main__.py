"""`python -m nnplug.api`: for those who change the contract, in a checkout of nnplug."""

import click

from nnplug.versioning.release import faults, release, update
from nnplug_spec import Error


@click.command()
@click.argument("action", type=click.Choice(["check", "update", "release"]))
def main(action: str) -> None:
    """Maintain the contract's snapshots, in spec/nnplug_spec/snapshots.

    `update` rewrites the snapshot of API_VERSION, unless it is released.

    `release` records its checksum in released.sha256. Any later change needs a higher minor.

    `check` fails if the contract differs from its snapshot, a released snapshot was edited or is
    missing, a bump is too small, the major is not 1, or the host reads a newer member directly.
    The tests do the same.
    """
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
