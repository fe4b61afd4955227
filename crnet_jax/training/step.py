"""The training state, and the compiled step that advances it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AbstractMesh, Mesh

from crnet_jax import runtime
from crnet_jax.errors import check_input
from crnet_jax.models.interface import Metrics, Variables
from crnet_jax.threads import map_in_threads
from crnet_jax.training.optimizers import compute_global_norm
from crnet_jax.training.schedule import Schedule

LossFunction = Callable[[Variables, Any, jax.Array], tuple[Metrics, Variables]]
"""(variables, batch, random key) -> (metrics, updated batch statistics)."""


class TrainState(NamedTuple):
    """The content of a checkpoint."""

    step: jax.Array | np.ndarray  # the number of batches consumed, including skipped ones
    params: Variables
    batch_stats: Variables  # empty for a network without batch normalization
    optimizer: optax.OptState

    @property
    def variables(self) -> Variables:
        """The network's Flax variables."""
        return {"params": self.params, "batch_stats": self.batch_stats}


def create_train_state(variables: Variables, optimizer: optax.GradientTransformation) -> TrainState:
    """Return the state before the first step, as NumPy arrays.

    Raises:
        InputError: if `variables` has collections other than `params` and `batch_stats`.
    """
    check_input(
        variables.keys() <= {"params", "batch_stats"},
        f"a network may have the collections params and batch_stats, got {sorted(variables)}; "
        "keep other state in batch_stats",
    )
    params, batch_stats = variables["params"], variables.get("batch_stats", {})
    optimizer_state = jax.device_get(optimizer.init(params))
    return TrainState(np.zeros((), np.int32), params, batch_stats, optimizer_state)


class _GradientOutput(NamedTuple):
    gradients: Variables
    metrics: Metrics
    batch_stats: Variables


class TrainStep:
    """One data-parallel update. Batch normalization uses the statistics of all devices.

    The gradient and the update are two programs, because on the CPU the time to compile a program,
    or to load it from the cache, is quadratic in its size. The host loops over micro-batches,
    because inside a compiled loop the CPU's convolution gradients use a naive kernel.

    Args:
        loss: gets a random key derived from `seed`, the step and the micro-batch index.
        optimizer: gives the update's direction, without the learning rate.
        schedule: is evaluated at the state's step, so that a skipped batch does not shift it.
        mesh: the devices that each batch is sharded over.
        micro_batch_count: the number of micro-batches whose gradients are averaged.
        seed: the run's seed.
    """

    def __init__(
        self,
        loss: LossFunction,
        optimizer: optax.GradientTransformation,
        schedule: Schedule,
        mesh: Mesh | AbstractMesh,
        micro_batch_count: int = 1,
        seed: int = 0,
    ) -> None:
        replicated = runtime.get_replicated_sharding(mesh)
        batch_sharding = runtime.get_batch_sharding(mesh)
        jit = functools.partial(jax.jit, in_shardings=replicated, out_shardings=replicated)

        def compute_gradients(
            variables: Variables, batch: Any, step: jax.Array, micro_batch_index: jax.Array
        ) -> _GradientOutput:
            step_rng = jax.random.fold_in(jax.random.key(np.uint32(seed)), step)
            rng = jax.random.fold_in(step_rng, micro_batch_index)
            return _compute_gradients(loss, variables, batch, rng)

        def apply_gradients(
            state: TrainState, total: _GradientOutput
        ) -> tuple[TrainState, Metrics]:
            if micro_batch_count > 1:
                total = jax.tree.map(lambda x: x / micro_batch_count, total)
            return _apply_gradients(optimizer, schedule, state, total)

        def split_batch(batch: Any) -> list[Any]:
            """Give each micro-batch every nth row.

            No sample moves to another device, and its micro-batch does not depend on the mesh.
            """
            groups = jax.tree.map(lambda x: x.reshape(-1, micro_batch_count, *x.shape[1:]), batch)
            return [jax.tree.map(lambda x, i=i: x[:, i], groups) for i in range(micro_batch_count)]

        self._is_accumulating = micro_batch_count > 1
        self._split_batch = jit(
            split_batch, in_shardings=batch_sharding, out_shardings=batch_sharding
        )
        self._compute_gradients: Any = jit(
            compute_gradients, in_shardings=(replicated, batch_sharding, replicated, replicated)
        )
        self._add_outputs = jit(optax.tree.add, donate_argnums=0)
        self._apply_gradients: Any = jit(apply_gradients, donate_argnums=0)

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        """Return the next state and the step's metrics. The buffers of `state` are donated."""
        micro_batches = self._split_batch(batch) if self._is_accumulating else [batch]
        outputs = (
            self._compute_gradients(state.variables, micro_batch, state.step, np.int32(index))
            for index, micro_batch in enumerate(micro_batches)
        )
        return self._apply_gradients(state, functools.reduce(self._add_outputs, outputs))

    def trace(self, state: TrainState, batch: Any) -> tuple[jax.stages.Traced, jax.stages.Traced]:
        """Trace the gradient's program and the update's. The arguments may be abstract."""
        if self._is_accumulating:
            batch = self._split_batch.eval_shape(batch)[0]
        gradients = self._compute_gradients.trace(state.variables, batch, state.step, np.int32(0))
        return gradients, self._apply_gradients.trace(state, gradients.out_info)

    def compile(self, state: TrainState, batch: Any) -> int:
        """Compile ahead of the first call, and return the bytes that a step needs per device."""
        lowered = (program.lower() for program in self.trace(state, batch))
        # Sequential with several processes, whose GPUs share autotuning results as they compile.
        map_programs: Any = map_in_threads if jax.process_count() == 1 else map
        self._compute_gradients, self._apply_gradients = map_programs(
            jax.stages.Lowered.compile, lowered
        )
        memory = self._compute_gradients.memory_analysis()
        optimizer_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state.optimizer))
        return (
            memory.argument_size_in_bytes
            + memory.output_size_in_bytes
            + memory.temp_size_in_bytes
            + optimizer_bytes
        )


def _compute_gradients(
    loss: LossFunction, variables: Variables, batch: Any, rng: jax.Array
) -> _GradientOutput:
    def compute_loss(params: Variables) -> tuple[jax.Array, tuple[Metrics, Variables]]:
        metrics, batch_stats = loss(variables | {"params": params}, batch, rng)
        return metrics["loss"], (metrics, batch_stats)

    gradients, (metrics, batch_stats) = jax.grad(compute_loss, has_aux=True)(variables["params"])
    return _GradientOutput(gradients, metrics, batch_stats)


def _apply_gradients(
    optimizer: optax.GradientTransformation,
    schedule: Schedule,
    state: TrainState,
    output: _GradientOutput,
) -> tuple[TrainState, Metrics]:
    gradients, metrics, batch_stats = output
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    step = jnp.asarray(state.step)
    learning_rate = schedule.learning_rate(step)
    params = jax.tree.map(
        lambda param, update: param - learning_rate * update, state.params, updates
    )
    if schedule.batch_stats_update_scale is not None:
        update_scale = schedule.batch_stats_update_scale(step)
        batch_stats = optax.incremental_update(batch_stats, state.batch_stats, update_scale)

    gradient_norm = compute_global_norm(gradients)
    is_finite = jnp.isfinite(metrics["loss"] + gradient_norm + compute_global_norm(batch_stats))
    updated = TrainState(step, params, batch_stats, optimizer_state)
    state = optax.tree.where(is_finite, updated, state)._replace(step=step + 1)
    return state, metrics | {
        "gradient_norm": gradient_norm,
        "learning_rate": learning_rate,
        "finite": is_finite,
    }
