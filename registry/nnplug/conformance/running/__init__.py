"""Running a test case on a backend, comparing its results, and shrinking it if it fails."""
