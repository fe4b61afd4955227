"""Interpolation of a ViT's position embedding, as in PyTorch."""

import cv2
import numpy as np
from PIL import Image


def create_bicubic_matrix(input_size: int, output_size: int, antialias: bool) -> np.ndarray:
    """Return the float32 matrix (output_size, input_size) that resizes one axis.

    PyTorch's bicubic kernel is OpenCV's without `antialias`, and Pillow's with it.
    """
    identity = np.eye(input_size, dtype=np.float32)
    if antialias:
        image = Image.fromarray(identity)
        return np.asarray(image.resize((input_size, output_size), Image.Resampling.BICUBIC))
    return cv2.resize(identity, (input_size, output_size), interpolation=cv2.INTER_CUBIC)
