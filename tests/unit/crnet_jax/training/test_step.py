from contextlib import closing

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

from crnet_jax import InputError, runtime
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingLossConfig
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import NetworkOutputs
from crnet_jax.models.variables import compute_checksum
from crnet_jax.training.checkpoints import CheckpointStore
from crnet_jax.training.config import OptimizerConfig
from crnet_jax.training.loss import NetworkLoss
from crnet_jax.training.schedule import Schedule, create_schedule
from crnet_jax.training.step import TrainStep, create_train_state
from tests.helpers.step_case import CONFIG, create_batch, create_step_and_state

CONSTANT_SCHEDULE = Schedule(lambda _: 0.1)


@pytest.fixture(scope="module")
def bfloat16_step():
    train_step, initial_state = create_step_and_state(optax.scale_by_adam(), "bfloat16")
    train_step.compile(initial_state, create_batch(4))
    return train_step, initial_state


@pytest.mark.parametrize(
    "batch_options", [{"instance_count": 0}, {"instance_count": 1}, {"is_masked": True}, {}]
)
def test_sparse_batches_give_finite_float32_updates(bfloat16_step, batch_options):
    train_step, initial_state = bfloat16_step
    state, metrics = train_step(initial_state, create_batch(4, **batch_options))
    assert metrics["finite"] and metrics["gradient_norm"] > 0
    for leaf in jax.tree.leaves((state.variables, metrics["loss"], metrics["push"])):
        assert leaf.dtype == np.float32 and np.isfinite(leaf).all()


def test_loss_is_weighted_sum_from_paper(bfloat16_step):
    train_step, initial_state = bfloat16_step
    metrics = jax.device_get(train_step(initial_state, create_batch(4))[1])
    heatmap_loss = 0.9 * metrics["heatmap"] + 0.1 * metrics["refined"]
    tag_loss = 2e-4 * metrics["pull"] + 6e-4 * metrics["push"]
    assert metrics["loss"] == pytest.approx(heatmap_loss + tag_loss, rel=1e-5)


def test_non_finite_step_only_increments_step(bfloat16_step):
    train_step, initial_state = bfloat16_step
    before = jax.device_get(train_step(initial_state, create_batch(4))[0])
    batch = create_batch(4)
    batch.targets.patches[0].profiles[1, 0, 0] = np.inf
    after, metrics = train_step(before, batch)
    assert not metrics["finite"] and after.step == 2
    jax.tree.map(np.testing.assert_array_equal, after._replace(step=before.step), before)


def test_state_is_donated(bfloat16_step):
    train_step, initial_state = bfloat16_step
    sharding = runtime.get_replicated_sharding(runtime.create_data_mesh())
    state, _ = train_step(jax.device_put(initial_state, sharding), create_batch(4))
    train_step(state, create_batch(4))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))


def test_accumulation_averages_micro_batches_of_every_nth_row():
    def compute_loss(variables, rows, _rng):
        """Both the gradient and the statistic depend on which rows are in the micro-batch."""
        return {"loss": variables["params"]["w"] * rows.prod()}, {"max": rows.max()}

    variables = {"params": {"w": np.float32(2)}, "batch_stats": {"max": np.float32(0)}}
    optimizer = optax.identity()
    mesh = runtime.create_data_mesh()
    train_step = TrainStep(compute_loss, optimizer, CONSTANT_SCHEDULE, mesh, micro_batch_count=3)
    batch = np.arange(1, 7, dtype=np.float32)
    state, metrics = train_step(create_train_state(variables, optimizer), batch)
    gradient = (1 * 4 + 2 * 5 + 3 * 6) / 3
    actual = state.step, metrics["loss"], state.params["w"], state.batch_stats["max"]
    np.testing.assert_allclose(actual, [1, 2 * gradient, 2 - 0.1 * gradient, 5], rtol=1e-6)


def test_other_variable_collections_are_rejected():
    with pytest.raises(InputError, match=r"params and batch_stats, got \['cache', 'params'\]"):
        create_train_state({"params": {}, "cache": {}}, optax.identity())


def compute_random_loss(variables, rows, rng):
    """Report a random number for each micro-batch, whose one row is a one-hot vector."""
    samples = jax.random.uniform(rng) * rows[0]
    return {"loss": variables["params"]["w"], "samples": samples}, {}


def sample_with_step_keys(seed, first_step, step_count):
    """Return (step_count, 2) random numbers, one from the key of each of two micro-batches."""
    optimizer = optax.identity()
    mesh = runtime.create_data_mesh()
    train_step = TrainStep(compute_random_loss, optimizer, CONSTANT_SCHEDULE, mesh, 2, seed)
    state = create_train_state({"params": {"w": np.float32(1)}}, optimizer)
    state = state._replace(step=np.int32(first_step))
    samples = []
    for _ in range(step_count):
        state, metrics = train_step(state, np.eye(2, dtype=np.float32))
        samples.append(metrics["samples"])
    return np.array(samples)


def test_random_key_differs_between_seeds_steps_and_micro_batches():
    samples = [sample_with_step_keys(seed, 0, step_count=3) for seed in (0, 1, 2**32 - 1)]
    assert len(np.unique(samples)) == 3 * 3 * 2


def test_random_key_is_reproduced_after_resume():
    expected = sample_with_step_keys(seed=1, first_step=0, step_count=4)[2:]
    np.testing.assert_array_equal(sample_with_step_keys(1, first_step=2, step_count=2), expected)


def test_program_without_random_numbers_does_not_depend_on_seed():
    """Runs with different seeds then share one entry of the compilation cache."""

    def compute_loss(variables, rows, _rng):
        return {"loss": variables["params"]["w"] * rows.sum()}, {}

    optimizer = optax.identity()
    mesh = runtime.create_data_mesh()
    state = create_train_state({"params": {"w": np.float32(1)}}, optimizer)
    texts = set()
    for seed in (0, 1):
        train_step = TrainStep(compute_loss, optimizer, CONSTANT_SCHEDULE, mesh, seed=seed)
        gradient_program, _ = train_step.trace(state, np.ones(mesh.size, np.float32))
        texts.add(gradient_program.lower().as_text())
    assert len(texts) == 1


class DropoutNetwork(nn.Module):
    """A network for `NetworkLoss` with two random streams, and without batch normalization."""

    method = create_method(CONFIG)

    @nn.compact
    def __call__(self, images, train=False):
        features = nn.LayerNorm()(nn.Dense(8)(images))
        features = nn.Dropout(0.5)(features, deterministic=not train)
        features = nn.Dropout(0.5, rng_collection="drop_path")(features, deterministic=not train)
        heatmaps = nn.Dense(17)(features)
        coarse_heatmaps = heatmaps[:, ::4, ::4]
        return NetworkOutputs((coarse_heatmaps, heatmaps), tags=coarse_heatmaps)


def test_network_with_dropout_and_no_batch_stats_resumes_exactly(tmp_path):
    network = DropoutNetwork()
    batch = create_batch(2)
    variables = jax.device_get(jax.jit(network.init)(jax.random.key(0), np.zeros((1, 32, 32, 3))))
    optimizer = optax.scale_by_adam()
    initial_state = create_train_state(variables, optimizer)
    # A warm start also scales the update of the batch statistics.
    schedule = create_schedule(OptimizerConfig(), 10, batch_size=2, is_warm_start=True)
    loss = NetworkLoss(network, AssociativeEmbeddingLossConfig())
    train_step = TrainStep(loss, optimizer, schedule, runtime.create_data_mesh())
    train_step.compile(initial_state, batch)

    state, metrics = jax.device_get(train_step(initial_state, batch))
    assert metrics["finite"] and state.batch_stats == {}
    assert compute_checksum(state.params) != compute_checksum(initial_state.params)
    _, next_key_metrics = train_step(initial_state._replace(step=state.step), batch)
    assert next_key_metrics["loss"] != metrics["loss"]  # only the dropout masks differ

    with closing(CheckpointStore(tmp_path, keep_count=1)) as store:
        store.save(state)
    with closing(CheckpointStore(tmp_path, keep_count=1)) as store:
        restored = store.restore(initial_state)
    assert restored.step == 1 and restored.batch_stats == {}
    expected = train_step(state, batch)
    jax.tree.map(np.testing.assert_array_equal, train_step(restored, batch), expected)
