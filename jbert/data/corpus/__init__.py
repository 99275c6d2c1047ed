"""Unlabelled text as a token store, with its held-out part."""
