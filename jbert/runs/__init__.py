"""From a config to a run: training it, planning it, and sweeping over many."""
