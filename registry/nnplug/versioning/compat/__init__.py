"""Judging a plugin against a version of the API, from its metadata and source alone."""
