"""A network's inputs, from files, from numbers on a command line, or made up from a seed."""
