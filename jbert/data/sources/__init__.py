"""From what users point at to a list of files."""
