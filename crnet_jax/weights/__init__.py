"""Pretrained weights: PyTorch checkpoints, the model zoo and warm starts."""
