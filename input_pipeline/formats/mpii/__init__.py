"""Readers of MPII Human Pose annotations, and readers and writers of its results files."""
