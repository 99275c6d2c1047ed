"""Use a loaded model: embed, fill masks, predict and score."""
