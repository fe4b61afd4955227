"""Reports a run's metrics to the progress bar and the log, and counts non-finite steps."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.evaluation import Scores
from crnet_jax.log import logger
from crnet_jax.models.interface import Metrics
from crnet_jax.progress import ProgressBar

MAX_CONSECUTIVE_SKIPS = 20

_PRINTED_ERRORS = "mean_pixel_error", "missed_instances"

LogFunction = Callable[[int, dict[str, float]], None]
"""Takes a step and its scalars by name."""


class _PendingStep(NamedTuple):
    """A step whose metrics have not been copied from the devices."""

    step: int
    metrics: Metrics
    input_wait_seconds: float


class MetricMonitor:
    """Averages the metrics of the steps in each logging interval.

    Args:
        log_scalars: receives the `train/*` means and the `validation/*` scores.
        progress_bar: is advanced once per step.
        log_interval: the number of steps between logged means.
        batch_size: the number of images per step, for the throughput.
    """

    def __init__(
        self,
        log_scalars: LogFunction,
        progress_bar: ProgressBar,
        log_interval: int,
        batch_size: int,
    ) -> None:
        self._log_scalars = log_scalars
        self._progress_bar = progress_bar
        self._log_interval = log_interval
        self._batch_size = batch_size
        self._pending_steps: deque[_PendingStep] = deque()
        self._last_step = 0
        self._consecutive_skip_count = 0
        self._status_suffix = ""
        self._interval_metrics: list[Metrics] = []
        self._interval_start_time = time.perf_counter()
        self._input_wait_seconds = 0.0

    def record_step(self, step: int, metrics: Metrics, input_wait_seconds: float = 0) -> None:
        """Queue the `metrics` of `step`, and process those of the previous step.

        With this delay of one step, the devices never wait for the host to read a result.

        Args:
            step: the number of steps taken, including this one.
            metrics: from `TrainStep`. They may still be computing.
            input_wait_seconds: the time for which the devices were idle, waiting for a batch.

        Raises:
            InputError: after `MAX_CONSECUTIVE_SKIPS` consecutive non-finite steps.
        """
        self._pending_steps.append(_PendingStep(step, metrics, input_wait_seconds))
        if len(self._pending_steps) > 1:
            self._process_step(self._pending_steps.popleft())

    def are_devices_idle(self) -> bool:
        """Return whether the devices have finished every recorded step."""
        return not self._pending_steps or self._pending_steps[-1].metrics["loss"].is_ready()  # type: ignore[attr-defined]

    def flush(self) -> None:
        """Process all queued steps, log their means, and start a new interval.

        Raises:
            InputError: after `MAX_CONSECUTIVE_SKIPS` consecutive non-finite steps.
        """
        while self._pending_steps:
            self._process_step(self._pending_steps.popleft())
        self._finish_interval()

    def record_validation(self, step: int, scores: Scores) -> None:
        """Log the `scores` that are not None. The throughput excludes the validation's time."""
        defined_scores = {name: value for name, value in scores.items() if value is not None}
        scalars = {f"validation/{name}": value for name, value in defined_scores.items()}
        self._log_scalars(step, scalars)
        self._interval_start_time = time.perf_counter()
        formatted_scores = [
            f"{name} {round(value, 3):g}"
            for index, (name, value) in enumerate(defined_scores.items())
            if index < 2 or name in _PRINTED_ERRORS
        ]
        logger.info(f"step {step}: validation {', '.join(formatted_scores)}")

    def _process_step(self, pending: _PendingStep) -> None:
        metrics = jax.device_get(pending.metrics)
        self._last_step = pending.step
        self._input_wait_seconds += pending.input_wait_seconds
        if metrics.pop("finite"):
            self._consecutive_skip_count = 0
            self._interval_metrics.append(metrics)
        else:
            self._consecutive_skip_count += 1
            logger.warning(
                f"step {pending.step}: skipped, because the loss or a gradient was not finite"
            )
            check_input(
                self._consecutive_skip_count < MAX_CONSECUTIVE_SKIPS,
                f"{MAX_CONSECUTIVE_SKIPS} steps in a row were not finite; "
                "try a lower --optimizer.learning-rate, or --precision float32",
            )
        if pending.step % self._log_interval == 0:
            self._finish_interval()
        self._progress_bar.advance(f"loss {metrics['loss']:.3g}{self._status_suffix}")

    def _finish_interval(self) -> None:
        """Log the means of the interval's finite steps, if there are any, and reset it."""
        now = time.perf_counter()
        if self._interval_metrics:
            elapsed_seconds = now - self._interval_start_time
            image_count = len(self._interval_metrics) * self._batch_size
            means = {}
            for name in self._interval_metrics[0]:
                means[name] = float(np.mean([metrics[name] for metrics in self._interval_metrics]))
            means["images_per_second"] = image_count / elapsed_seconds
            means["data_wait"] = min(self._input_wait_seconds / elapsed_seconds, 1)
            self._status_suffix = f"  data wait {means['data_wait']:.0%}"
            scalars = {f"train/{name}": value for name, value in means.items()}
            self._log_scalars(self._last_step, scalars)
        self._interval_metrics = []
        self._interval_start_time = now
        self._input_wait_seconds = 0.0
