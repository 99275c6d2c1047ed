"""Tokens to packed rows, and their masks."""
