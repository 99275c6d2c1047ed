"""The encoder and its heads, as Flax modules that know nothing of devices, tasks or files."""
