"""A training sample. This module is separate from the loss, since loader workers need no Flax."""

from typing import Any, NamedTuple

import numpy as np


class Sample(NamedTuple):
    """An augmented image or crop with its targets. In a batch, every array has a leading axis."""

    image: np.ndarray  # (H, W, 3) RGB uint8
    targets: Any  # from `PoseMethod.encode_targets`
