"""Converts the training state of format version 1, which differs only in Muon's state.

Version 1 stored Muon's momentum as the sum of `optax.trace`. Version 2 stores optax's `MuonState`,
whose momentum is a moving average, with the kernels of each shape stacked.
"""

from typing import Any

import jax
import optax

from crnet_jax.training.optimizers import MUON_MOMENTUM, select_muon_kernels, stack_by_shape
from crnet_jax.training.step import TrainState


def create_version_1_template(template: TrainState) -> TrainState:
    """Return the tree, with arrays of the right shapes, that version 1 stored for `template`."""

    def convert_node(node: Any) -> Any:
        if not _is_muon_state(node):
            return node
        return optax.TraceState(select_muon_kernels(template.params)), optax.EmptyState()

    return jax.tree.map(convert_node, template, is_leaf=_is_muon_state)


def migrate_version_1_state(stored: TrainState, template: TrainState) -> TrainState:
    """Convert `stored`, read with `create_version_1_template`, to the structure of `template`."""

    def convert_node(template_node: Any, stored_node: Any) -> Any:
        if not _is_muon_state(template_node):
            return stored_node
        trace_state, _ = stored_node
        traces = jax.device_get(stack_by_shape(trace_state.trace))
        return template_node._replace(
            count=optax.tree.get(stored.optimizer, "count"),  # Adam's, without the skipped steps
            mu=jax.tree.map(lambda trace: (1 - MUON_MOMENTUM) * trace, traces),
        )

    return jax.tree.map(convert_node, template, stored, is_leaf=_is_muon_state)


def _is_muon_state(node: Any) -> bool:
    return isinstance(node, optax.contrib.MuonState)
