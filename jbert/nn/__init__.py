"""The layers of a Transformer, as Flax modules that know nothing of tasks or files."""
