"""Metrics as pure functions of the truth and the predictions. Each gives Python floats, and none is NaN."""
