"""Turns a config into objects. This is what the commands call."""
