"""Augmentation, and the conversion of labelled images to training samples."""
