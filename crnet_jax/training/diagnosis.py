"""Warns of a run whose logged metrics show that its model will not work."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from crnet_jax.log import logger
from crnet_jax.methods.base import PoseMethod
from crnet_jax.training.callbacks import Callback

_PERIOD_COUNT = 4
_MIN_PERIOD_STEPS = 100


class DiagnosisCallback(Callback):
    """Logs the result of `method.diagnose_training` on each quarter of a run except the first.

    In a run of under 400 steps, each period is 100 steps, and the last one is what remains.
    """

    def __init__(self, method: PoseMethod, step_count: int, batch_size: int) -> None:
        self._method = method
        self._step_count = step_count
        self._batch_size = batch_size
        self._period_steps = max(step_count / _PERIOD_COUNT, _MIN_PERIOD_STEPS)
        self._previous_step = 0
        self._metric_sums: defaultdict[str, float] = defaultdict(float)

    def on_train_start(self, step: int, settings: Mapping[str, Any]) -> None:
        self._previous_step = step

    def on_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        if "train/loss" not in metrics:
            return
        previous_step, self._previous_step = self._previous_step, step
        if previous_step < self._period_steps:
            return
        sample_count = (step - previous_step) * self._batch_size
        for name, mean in metrics.items():
            self._metric_sums[name.removeprefix("train/")] += sample_count * mean
        is_period_end = step // self._period_steps > previous_step // self._period_steps
        if is_period_end or step == self._step_count:
            if warning := self._method.diagnose_training(self._metric_sums):
                logger.warning(f"step {step}: {warning}")
            self._metric_sums.clear()
