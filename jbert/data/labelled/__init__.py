"""Turn records into examples for fine-tuning, prediction and scoring, with their labels or without."""
