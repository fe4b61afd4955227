"""Evaluation protocols: which samples are predicted, and how the predictions are scored."""
