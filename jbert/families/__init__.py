"""One file for each model family: how its shape and its parameters are named on Hugging Face."""
