"""Hooks for users' code in the training loop."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


class Callback:
    """The base class of training callbacks. Override the methods that you need.

    They run on the primary process, between steps. If one raises an exception, the run saves a
    checkpoint and stops, and `train` raises that exception.
    """

    def on_train_start(self, step: int, settings: Mapping[str, Any]) -> None:
        """Called before the first step, with the steps already taken and the run's settings."""

    def on_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Called with the scalars that TensorBoard gets, as `train/loss` and `validation/AP`."""

    def on_images(self, step: int, images: Mapping[str, np.ndarray]) -> None:
        """Called after a validation with RGB uint8 images (H, W, 3) of predicted poses, by name."""

    def on_train_end(self, step: int) -> None:
        """Called once the last checkpoint is saved, also if the run stops early."""


class CallbackList:
    """Calls several callbacks, and keeps their first exception until the run has saved."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._callbacks = callbacks
        self.error: Exception | None = None

    def notify(self, call: Callable[[Callback], None]) -> None:
        """Apply `call` to each callback, and store the first exception in `error`."""
        for callback in self._callbacks:
            try:
                call(callback)
            except Exception as error:
                if self.error is None:
                    self.error = error
