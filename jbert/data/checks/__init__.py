"""Look at a column as a whole, and find the one reading that fits it.

Where several fit, the data is refused with their names and the setting that chooses.
"""
