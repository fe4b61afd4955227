"""Progress bars on stderr."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Self

from rich import progress

from crnet_jax.log import logger, stderr_console

_LOG_INTERVAL_SECONDS = 30


class ProgressBar:
    """A context manager that reports progress, throughput and remaining time.

    It shows a bar if stderr is a terminal, and otherwise logs a line every 30 seconds.

    Args:
        label: the name of one unit of work, such as "step" or "image".
        total: the total number of units, or 0 if it is unknown.
        completed: the number of units that are already complete, as in a resumed run.
        images_per_unit: converts the throughput from units to images per second.
    """

    def __init__(
        self, label: str, total: int, completed: int = 0, images_per_unit: int = 1
    ) -> None:
        self._label = label
        self._total = total
        self._images_per_unit = images_per_unit
        self._progress = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=stderr_console,
            transient=True,
            redirect_stdout=False,
            speed_estimate_period=120,
            disable=not stderr_console.is_terminal,
        )
        self._progress.add_task(
            self._format_count(completed), total=total or None, completed=completed
        )
        self._last_log_time = time.monotonic()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        if stderr_console.is_terminal:
            self._progress.stop()

    def advance(self, suffix: str = "") -> None:
        """Count one completed unit, and show `suffix` at the end of the status line."""
        (task,) = self._progress.tasks
        self._progress.advance(task.id)
        status = self._format_count(task.completed)
        if task.speed:
            status += f"  {task.speed * self._images_per_unit:.1f} images/s"
            if self._total:
                status += f"  {timedelta(seconds=task.time_remaining or 0)} left"
        self._progress.update(task.id, description=f"{status}  {suffix}".rstrip())
        is_log_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if is_log_due and not stderr_console.is_terminal:
            logger.info(task.description)
            self._last_log_time = time.monotonic()

    def _format_count(self, completed: float) -> str:
        return f"{self._label} {completed:.0f}" + (f"/{self._total}" if self._total else "")


def track_progress[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    """Yield `items`, and advance a `ProgressBar(label, total)` after each one."""
    with ProgressBar(label, total) as progress_bar:
        for item in items:
            yield item
            progress_bar.advance()
