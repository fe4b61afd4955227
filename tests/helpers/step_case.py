"""A tiny training problem. As a script, it saves the results of one step on all devices."""

import sys

import jax
import numpy as np
import optax

from crnet_jax import runtime
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingLossConfig,
    AssociativeEmbeddingTargetConfig,
)
from crnet_jax.methods.base import create_method
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import flatten_variables, initialize_variables
from crnet_jax.training.loss import NetworkLoss
from crnet_jax.training.sample import Sample
from crnet_jax.training.schedule import Schedule
from crnet_jax.training.step import TrainStep, create_train_state
from tests.helpers.support import create_tiny_config

CONFIG = create_tiny_config(input_size=32)
INPUT_SHAPE = CONFIG.preprocessing.input_shape


def create_batch(batch_size, instance_count=2, is_masked=False):
    """Return random samples. With `is_masked`, the heatmap loss covers none of their cells."""
    rng = np.random.default_rng(0)
    method = create_method(CONFIG)
    loss_mask = np.full((8, 8), not is_masked)
    samples = []
    for _ in range(batch_size):
        image = rng.integers(0, rng.integers(50, 256), (*INPUT_SHAPE, 3), np.uint8)
        points = rng.uniform(0, 31, (instance_count, 17, 2))
        keypoints = np.dstack([points, np.ones((instance_count, 17))])
        targets = method.encode_targets(
            keypoints, INPUT_SHAPE, loss_mask, AssociativeEmbeddingTargetConfig()
        )
        samples.append(Sample(image, targets))
    return jax.tree.map(lambda *arrays: np.stack(arrays), *samples)


def create_step_and_state(optimizer, precision="float32"):
    """Return a `TrainStep` with a learning rate of 1, and its initial state as NumPy arrays."""
    network = build_network(CONFIG, runtime.get_compute_dtype(precision))
    loss = NetworkLoss(network, AssociativeEmbeddingLossConfig())
    train_step = TrainStep(loss, optimizer, Schedule(lambda _: 1.0), runtime.create_data_mesh())
    return train_step, create_train_state(initialize_variables(network, 0, INPUT_SHAPE), optimizer)


def save_step_results(output_path, batch_size):
    train_step, state = create_step_and_state(optax.trace(decay=0))  # its state is the gradient
    state, metrics = train_step(state, create_batch(batch_size))
    results = {"gradients": state.optimizer.trace, "stats": state.batch_stats, "metrics": metrics}
    np.savez(output_path, device_count=len(state.step.devices()), **flatten_variables(results))


if __name__ == "__main__":
    save_step_results(sys.argv[1], int(sys.argv[2]))
