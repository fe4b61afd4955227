"""The schedules of the learning rate and of the batch normalization statistics."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from crnet_jax.layers.normalization import BN_MOMENTUM
from crnet_jax.training.config import OptimizerConfig

# The bounds of the default warm-up, which is otherwise a tenth of the run.
_MAX_WARMUP_STEPS = 500
_MIN_WARM_START_WARMUP_STEPS = 10

_WARM_START_INITIAL_FACTOR = 1e-3  # the first step's fraction of the peak learning rate


class Schedule(NamedTuple):
    """Functions of the number of steps already taken."""

    learning_rate: Callable[[jax.Array], jax.Array]
    batch_stats_update_scale: Callable[[jax.Array], jax.Array] | None = None
    """The factor on a step's update of the running BN statistics. None: always 1."""


def create_schedule(
    config: OptimizerConfig, step_count: int, batch_size: int, is_warm_start: bool = False
) -> Schedule:
    """Return the schedule of a run.

    Args:
        config: the learning rate, its warm-up and its decay.
        step_count: the total number of steps.
        batch_size: over all devices. The learning rate scales with its square root.
        is_warm_start: whether the run starts from a pose model. The warm-up then starts lower and
            also applies to the BN statistics, so that the first steps do not degrade that model.
    """
    warmup_steps = _get_warmup_steps(config, step_count, batch_size, is_warm_start)
    if is_warm_start and warmup_steps:
        initial_factor = _WARM_START_INITIAL_FACTOR
    else:
        initial_factor = 1 / (warmup_steps + 1)
    get_warmup_factor = optax.linear_schedule(initial_factor, 1, max(warmup_steps, 1))

    peak_learning_rate = config.learning_rate * math.sqrt(batch_size / config.reference_batch)
    drop_steps = [max(round(fraction * step_count), 1) for fraction in config.drops]

    def get_decay_factor(step: jax.Array) -> jax.Array | float:
        if config.decay == "linear":
            return 1 - step / step_count
        return config.drop_factor ** sum(step >= drop_step for drop_step in drop_steps)

    def get_learning_rate(step: jax.Array) -> jax.Array:
        return peak_learning_rate * get_warmup_factor(step) * get_decay_factor(step)

    schedule = Schedule(get_learning_rate, get_warmup_factor if is_warm_start else None)
    if averaging_step_count := int(config.settle * step_count):
        return _add_batch_stats_averaging(schedule, step_count - averaging_step_count)
    return schedule


def _get_warmup_steps(
    config: OptimizerConfig, step_count: int, batch_size: int, is_warm_start: bool
) -> int:
    if config.warmup_steps is not None:
        return config.warmup_steps
    warmup_steps = min(_MAX_WARMUP_STEPS, step_count // 10)
    if is_warm_start:
        return max(warmup_steps, _MIN_WARM_START_WARMUP_STEPS)
    return warmup_steps if batch_size > config.reference_batch else 0


def _add_batch_stats_averaging(schedule: Schedule, start_step: int) -> Schedule:
    """From `start_step` on, freeze the weights and make the BN statistics a cumulative mean.

    The exponential moving average covers about ten batches, which is noisy if they are small.
    """

    def get_learning_rate(step: jax.Array) -> jax.Array:
        return jnp.where(step < start_step, schedule.learning_rate(step), 0)

    def get_update_scale(step: jax.Array) -> jax.Array:
        get_base_scale = schedule.batch_stats_update_scale
        base_scale = get_base_scale(step) if get_base_scale else 1.0
        averaged_batch_count = jnp.maximum(step - start_step, 0) + 1
        mean_scale = 1 / averaged_batch_count / (1 - BN_MOMENTUM)
        return jnp.where(step < start_step, base_scale, mean_scale)

    return Schedule(get_learning_rate, get_update_scale)
