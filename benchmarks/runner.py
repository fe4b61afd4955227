"""Times several implementations of the same workload.

Each case has its own worker process, so that all compile concurrently and none inherits another's
thread pools. They are then timed round-robin, so that the host's load affects them equally.
"""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.pool import AsyncResult, Pool
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import BenchmarkResult
from crnet_jax.errors import check_input, summarize_error

_ROUND_COUNT = 5


class Workload(NamedTuple):
    """The function to time, and how to handle its output."""

    run: Callable[[], Any]
    """Returns an output, possibly before the device has computed it."""
    synchronize: Callable[[Any], object] = lambda _output: None
    """Blocks until an output of `run` is ready."""
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    """Converts an output of `run` to the array that is compared between cases."""
    free_device_memory: Callable[[], object] | None = None
    """Releases cached device memory after each round, for the other cases."""


class BenchmarkCase(NamedTuple):
    """One implementation in a comparison."""

    name: str
    create_workload: Callable[[], Workload]
    """Runs in the worker process, so it must be picklable."""
    image_count: int = 1
    """The number of images in one call."""
    is_baseline: bool = False
    """Whether the other cases' outputs and times are compared with this one's."""


class AgreementCheck(NamedTuple):
    """The maximum error between a case's output and the baseline's of the same `image_count`."""

    compute_error: Callable[[np.ndarray, np.ndarray], float]
    """Takes the baseline's output, then the other case's."""
    tolerance: float
    unit: str = ""


class _FirstCall(NamedTuple):
    output: np.ndarray
    seconds: float


def run_comparison(
    title: str,
    cases: Sequence[BenchmarkCase],
    agreement: AgreementCheck | None,
    min_seconds: float,
    deadline: float | None = None,
) -> Iterator[BenchmarkResult]:
    """Time each of `cases`.

    Args:
        title: the prefix of each result's name.
        cases: the implementations.
        agreement: how to compare their first outputs, or None to skip that.
        min_seconds: the minimum measurement time of each case.
        deadline: the value of `time.monotonic` at which a case without a first output is canceled.

    Yields:
        One result for each case, with its median over the rounds. A case that fails or is
        canceled has no time, and a remark with the reason.

    Raises:
        InputError: if an output exceeds the tolerance of `agreement`.
    """
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {case: stack.enter_context(context.Pool(1)) for case in cases}
        first_calls, failures = _start_cases(pools, deadline)
        remarks = {} if agreement is None else _check_agreement(first_calls, agreement)
        durations: dict[BenchmarkCase, list[float]] = {case: [] for case in first_calls}
        for _ in range(_ROUND_COUNT):
            for case in first_calls:
                durations[case].append(pools[case].apply(_time_round, [min_seconds / _ROUND_COUNT]))

    medians = {case: statistics.median(seconds) for case, seconds in durations.items()}
    baseline_seconds_per_image = min(
        (medians[case] / case.image_count for case in medians if case.is_baseline), default=None
    )
    for case in cases:
        name = f"{title}: {case.name}"
        if case in failures:
            yield BenchmarkResult(name, None, remark=failures[case])
            continue
        ratio = None
        if baseline_seconds_per_image and not case.is_baseline:
            ratio = medians[case] / case.image_count / baseline_seconds_per_image
        yield BenchmarkResult(
            name,
            medians[case],
            case.image_count,
            first_calls[case].seconds,
            ratio,
            remarks.get(case, ""),
        )


def _start_cases(
    pools: Mapping[BenchmarkCase, Pool], deadline: float | None
) -> tuple[dict[BenchmarkCase, _FirstCall], dict[BenchmarkCase, str]]:
    """Return the first call of each case that succeeds, and the error message of each other."""
    pending: dict[BenchmarkCase, AsyncResult[_FirstCall]] = {
        case: pool.apply_async(_run_first_call, [case.create_workload])
        for case, pool in pools.items()
    }
    first_calls, failures = {}, {}
    for case, result in pending.items():
        timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
        try:
            first_calls[case] = result.get(timeout)
        except multiprocessing.TimeoutError:
            failures[case] = "timed out before its first result; increase --deadline"
        except Exception as error:  # the other cases still run if one lacks a library or memory
            failures[case] = f"failed: {type(error).__name__}: {summarize_error(error)}"
    for case in failures:
        pools[case].terminate()
    return first_calls, failures


def _check_agreement(
    first_calls: Mapping[BenchmarkCase, _FirstCall], agreement: AgreementCheck
) -> dict[BenchmarkCase, str]:
    """Return a remark with the error of each case that has a baseline of its `image_count`."""
    baselines = {case.image_count: case for case in first_calls if case.is_baseline}
    remarks = {}
    for case, first_call in first_calls.items():
        if case.is_baseline or case.image_count not in baselines:
            continue
        baseline = baselines[case.image_count]
        error = agreement.compute_error(first_calls[baseline].output, first_call.output)
        error_text = f"{error:.2g}{agreement.unit}"
        check_input(
            error <= agreement.tolerance,
            f"the output of {case.name} differs from that of {baseline.name} by {error_text}, "
            f"which exceeds the tolerance of {agreement.tolerance}{agreement.unit}",
        )
        remarks[case] = f"agrees within {error_text}"
    return remarks


# The code below runs in a case's worker process.

_workload: Workload


def _run_first_call(create_workload: Callable[[], Workload]) -> _FirstCall:
    global _workload
    _workload = create_workload()
    start_time = time.perf_counter()
    output = _workload.to_numpy(_workload.run())
    seconds = time.perf_counter() - start_time
    if _workload.free_device_memory:
        _workload.free_device_memory()
    return _FirstCall(output, seconds)


def _time_round(min_seconds: float) -> float:
    """Return the mean time of pipelined calls: each is dispatched before the previous one ends."""
    if _workload.free_device_memory:
        _workload.synchronize(_workload.run())  # allocates the freed memory again
    start_time = time.perf_counter()
    output = _workload.run()
    call_count = 1
    while time.perf_counter() - start_time < min_seconds:
        previous_output, output = output, _workload.run()
        call_count += 1
        _workload.synchronize(previous_output)
    _workload.synchronize(output)
    elapsed_seconds = time.perf_counter() - start_time
    if _workload.free_device_memory:
        _workload.free_device_memory()
    return elapsed_seconds / call_count
