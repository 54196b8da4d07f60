"""Generating test cases from what a backend declares. Nothing here runs that backend."""
