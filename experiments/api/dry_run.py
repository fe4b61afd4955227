"""Estimates a run's memory by tracing its loss, without compiling, downloading or writing."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from crnet_jax import distributed, runtime
from crnet_jax.io.files import AnyPath
from crnet_jax.models.cost import estimate_activation_bytes
from crnet_jax.training.step import create_train_state
from crnet_jax.training.workdir import read_resumable_settings
from experiments.api.initialization import create_random_weights
from experiments.api.recipe import Recipe
from experiments.api.training_task import (
    create_batch_layout,
    create_recipe_transform,
    create_training_task,
)
from experiments.reporting.reports import Report
from input_pipeline.splits import Splits

_BATCHES_PER_DEVICE = 4  # the current batch, the next one, and two in the prefetch queue


def estimate_memory(
    recipe: Recipe,
    splits: Splits,
    workdir: AnyPath | None,
    host_count: int | None = None,
    device_count: int | None = None,
) -> Report:
    """Return a report of the run's batch layout and the memory that each device needs.

    Args:
        recipe: the recipe, as `prepare_run` returns it.
        splits: the run's data.
        workdir: the directory of a run to resume, if any, whose batch size then applies.
        host_count: the number of hosts that have the `device_count` accelerators.
        device_count: the number of accelerators to estimate for. None: the current devices.

    Raises:
        InputError: if the batch cannot be divided among the devices.
    """
    if device_count and recipe.precision == "auto":
        recipe = replace(recipe, precision="bfloat16")
    stored_settings = distributed.broadcast_from_primary(
        lambda: read_resumable_settings(workdir) if workdir else None, dict | None
    )
    layout = create_batch_layout(recipe, stored_settings, host_count, device_count)
    transform = create_recipe_transform(recipe, splits.train)
    weights = create_random_weights(transform.method.config, recipe.seed)
    task = create_training_task(recipe, weights, splits, layout, worker_count=0)
    state = jax.eval_shape(
        partial(create_train_state, optimizer=task.optimizer), task.initial_variables
    )
    sample = transform(0, np.random.default_rng(0)).sample
    sample_bytes = _count_bytes(sample)
    device_batch = jax.tree.map(
        lambda array: jax.ShapeDtypeStruct((layout.device_batch_size, *array.shape), array.dtype),
        sample,
    )
    loss_jaxpr = jax.make_jaxpr(task.loss)(state.variables, device_batch, jax.random.key(0))

    memory = {  # the names are --json keys
        "weights and optimiser": _count_bytes(state),
        "gradients": _count_bytes(state.params) * min(layout.micro_batches, 2),
        "batches": sample_bytes * _BATCHES_PER_DEVICE * layout.batch_size // layout.devices,
        "activations": estimate_activation_bytes(loss_jaxpr),
    }
    # XLA's temporary buffers depend on the device. On CPUs, they were smaller than the activations.
    min_bytes = sum(memory.values())
    max_bytes = min_bytes + memory["activations"]
    precision = str(runtime.get_compute_dtype(recipe.precision))
    remat_text = " with remat" if recipe.remat else ""
    lines = [
        f"{task.step_count} steps; {layout}",
        f"each host loads {sample_bytes * layout.host_batch_size / 1e6:.1f} MB per step",
        f"estimated memory of each device, in {precision}{remat_text}:",
        *(f"  {name:<24}{size / 1e9:>8.2f} GB" for name, size in memory.items()),
        f"  {'total':<24}{min_bytes / 1e9:>8.2f} GB, or up to {max_bytes / 1e9:.2f} with "
        "temporary buffers",
    ]
    fields = asdict(layout) | {
        "steps": task.step_count,
        "samples_per_device": layout.device_batch_size,
        "bytes_per_sample": sample_bytes,
        "precision": precision,
        "memory": memory,
        "bytes_per_device": [min_bytes, max_bytes],
    }
    return Report(fields, "\n".join(lines))


def _count_bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
