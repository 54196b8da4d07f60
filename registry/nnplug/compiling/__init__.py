"""`compile`, and the made-up runs that take a model through each plan of a bundle."""
