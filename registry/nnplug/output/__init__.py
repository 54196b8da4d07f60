"""What every tool uses to write its results: words, JSON values and whole files."""
