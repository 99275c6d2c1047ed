"""The step, the loop, checkpoints and reports. Nothing here knows a task or a model family."""
