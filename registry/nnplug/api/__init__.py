"""`python -m nnplug.api`, the maintainers' command. Its work is done in `nnplug.versioning`."""
