import json
from contextlib import closing

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.models.variables import compute_checksum
from crnet_jax.training.checkpoints import CheckpointStore
from crnet_jax.training.config import OptimizerConfig
from crnet_jax.training.optimizers import create_optimizer
from crnet_jax.training.run_settings import FORMAT_VERSION
from crnet_jax.training.step import TrainState, create_train_state
from crnet_jax.training.workdir import open_workdir
from tests.helpers.support import create_tiny_config, write_json_file


def create_random_params(seed):
    rng = np.random.default_rng(seed)
    shapes = {"kernel": (3, 3, 4, 8), "bias": (8,)}
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def create_version_1_muon(weight_decay):
    """Return an optimizer with the state of version 1's Muon, whose other part was stateless."""
    muon = optax.chain(optax.trace(0.95, nesterov=True), optax.identity())
    optimizer = optax.partition(
        {"muon": muon, "adam": optax.scale_by_adam()}, {"kernel": "muon", "bias": "adam"}
    )
    if not weight_decay:
        return optimizer
    is_kernel = {"kernel": True, "bias": False}
    return optax.chain(optimizer, optax.add_decayed_weights(weight_decay, is_kernel))


def run_three_updates(optimizer):
    """Return the state at step 4 of a run that skipped one step."""
    params = create_random_params(0)
    optimizer_state = optimizer.init(params)
    for seed in (1, 2, 3):
        _, optimizer_state = optimizer.update(create_random_params(seed), optimizer_state, params)
    return TrainState(np.array(4, np.int32), params, {}, jax.device_get(optimizer_state))


def save_version_1_checkpoint(directory, state):
    with ocp.CheckpointManager(directory) as manager:
        metadata = {"crc32": compute_checksum(state)}
        manager.save(int(state.step), args=ocp.args.PyTreeSave(state), custom_metadata=metadata)


@pytest.mark.parametrize("weight_decay", [0, 0.05])
def test_version_1_muon_state_is_migrated(tmp_path, weight_decay):
    save_version_1_checkpoint(tmp_path, run_three_updates(create_version_1_muon(weight_decay)))
    optimizer = create_optimizer(OptimizerConfig("muon", weight_decay=weight_decay), HRNetConfig())
    initial_state = create_train_state({"params": create_random_params(9)}, optimizer)

    with closing(CheckpointStore(tmp_path, keep_count=2)) as store:
        migrated = store.restore(initial_state)
        later_state = migrated._replace(step=np.array(5, np.int32))
        store.save(later_state)  # version 2, beside the checkpoint of version 1
        restored = store.restore(initial_state)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-6, strict=True)

    jax.tree.map(assert_close, migrated, run_three_updates(optimizer))
    jax.tree.map(np.testing.assert_array_equal, restored, later_state)


def test_resuming_upgrades_format_version_of_run_file(tmp_path):
    settings = {"method": "associative_embedding", "trunk": "hrnet", "seed": 1}
    write_json_file(tmp_path / "run.json", {"format_version": 1, "settings": {"seed": 1}})
    save_version_1_checkpoint(tmp_path / "checkpoints", run_three_updates(optax.scale_by_adam()))
    with open_workdir(tmp_path, create_tiny_config(), settings, {}, 2, is_resuming=True):
        content = json.loads((tmp_path / "run.json").read_text())
    assert content == {"format_version": FORMAT_VERSION, "settings": {"seed": 1}}
