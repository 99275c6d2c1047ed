"""A model's weights from a work directory, a Hugging Face folder, or another model."""
