"""Skeletons, annotations, boxes and poses."""
