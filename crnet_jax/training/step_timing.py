"""Measures the duration of a training step, including its input pipeline."""

import statistics
import time

import jax

from crnet_jax import runtime
from crnet_jax.training.loop import TrainingTask
from crnet_jax.training.prefetch import DevicePrefetcher
from crnet_jax.training.step import create_train_state

_WARMUP_STEP_COUNT = 4  # they compile, and empty the loader's buffers
_TIMED_STEP_COUNT = 9


def measure_step_seconds(task: TrainingTask) -> float:
    """Return the median time of a step of `task`, on a temporary state. All processes call it."""
    mesh = runtime.create_data_mesh()
    state = create_train_state(task.initial_variables, task.optimizer)
    # The step donates its state, whose buffers must not be those of `task.initial_variables`.
    state = jax.tree.map(jax.numpy.copy, runtime.replicate_arrays(state, mesh))
    train_step = task.create_train_step(mesh)
    step_count = _WARMUP_STEP_COUNT + _TIMED_STEP_COUNT
    durations = []
    with (
        runtime.translate_oom_errors(task.layout.get_memory_hint()),
        DevicePrefetcher(task.load_batches(0), step_count, mesh) as prefetcher,
    ):
        for _ in range(step_count):
            start_time = time.perf_counter()
            batch = prefetcher.get_next_batch(lambda: False, lambda: False)
            state, _ = jax.block_until_ready(train_step(state, batch))
            durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[_WARMUP_STEP_COUNT:])
