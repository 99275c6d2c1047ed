"""Whole models. Start with `bert.py`: the other files say how other families differ, and run models in batches."""
