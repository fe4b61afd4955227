"""Multi-person pose estimation in JAX and Flax.

import crnet_jax

poses = crnet_jax.load("vitpose-plus-small")("team.jpg")
"""

import importlib
from typing import TYPE_CHECKING, Any

from crnet_jax.errors import InputError

if TYPE_CHECKING:
    from crnet_jax.inference.estimator import Estimator
    from crnet_jax.inference.loading import load
    from crnet_jax.structures.poses import Poses
    from crnet_jax.video.frames import Frame
    from crnet_jax.video.smoothing import OneEuro
    from crnet_jax.video.tracking import Tracker

__all__ = ["Estimator", "Frame", "InputError", "OneEuro", "Poses", "Tracker", "load"]

# The module that defines each name. It is imported on first access, so that commands which run no
# network do not import JAX.
_LAZY_EXPORTS = {
    "Estimator": "inference.estimator",
    "Frame": "video.frames",
    "OneEuro": "video.smoothing",
    "Poses": "structures.poses",
    "Tracker": "video.tracking",
    "load": "inference.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY_EXPORTS[name]}"), name)
