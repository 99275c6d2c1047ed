"""Score a loaded model on the user's data."""
