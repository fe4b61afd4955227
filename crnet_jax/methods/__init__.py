"""Pose estimation methods, each with its config, head, targets, loss and decoder."""
