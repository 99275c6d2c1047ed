"""Objectives, one file each: the model with its heads, the targets and the loss."""
