"""Flax layers and blocks on NHWC arrays.

Every layer computes in the dtype of its input and has float32 parameters, so casting the images
sets the precision of a whole network. With `train`, batch normalization uses the statistics of the
batch and updates the `batch_stats` collection.
"""
