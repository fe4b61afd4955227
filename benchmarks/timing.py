"""A benchmark's result, and the timing of a function in this process."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

_MIN_CALL_COUNT = 3


@dataclass(frozen=True)
class BenchmarkResult:
    """One row of the report. The field names are the keys of `--json`."""

    name: str
    seconds: float | None
    """The time of one call. None if it could not be timed, and `remark` gives the reason."""
    images: int = 1
    """The number of images in one call."""
    first_call_seconds: float | None = None
    """Includes tracing, and compilation on a cache miss. That call is not part of `seconds`."""
    ratio: float | None = None
    """The time per image, divided by that of the fastest baseline case."""
    remark: str = ""

    def __str__(self) -> str:
        if self.seconds is None:
            return f"{self.name:<64}{self.remark}"
        notes = []
        if self.ratio:
            notes.append(f"{self.ratio:.2f}x as long")
        if self.first_call_seconds:
            notes.append(f"first call {self.first_call_seconds:.1f} s")
        if self.remark:
            notes.append(self.remark)
        timing = f"{self.seconds:>9.4f} s{self.images / self.seconds:>9.2f} images/s"
        return f"{self.name:<64}{timing}   {'; '.join(notes)}"


def measure_mean_time(
    name: str, function: Callable[[], object], image_count: int, min_seconds: float
) -> BenchmarkResult:
    """Return the mean time of `function`, over at least 3 calls and `min_seconds`.

    A median would mislead, because a read from a prefetch queue is either instant or slow.
    """
    first_call_seconds = _time_call(function)
    durations: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(durations) < _MIN_CALL_COUNT or time.perf_counter() < deadline:
        durations.append(_time_call(function))
    return BenchmarkResult(name, statistics.mean(durations), image_count, first_call_seconds)


def _time_call(function: Callable[[], object]) -> float:
    import jax  # the peers' processes import this module, and must not import JAX

    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time
