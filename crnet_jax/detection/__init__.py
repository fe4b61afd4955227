"""Object detection, which provides the boxes of top-down models."""
