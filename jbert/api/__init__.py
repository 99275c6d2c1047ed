"""The public names. docs/python.md is their manual."""
