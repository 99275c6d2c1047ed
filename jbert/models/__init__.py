"""Whole models: the encoder, the heads on top of it, their sizes, and running one in batches."""
