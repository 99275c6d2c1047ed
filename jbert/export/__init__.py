"""A model as a folder for other software, with its card and a trial run."""
