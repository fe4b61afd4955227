import numpy as np
import pytest

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.runtime import create_data_mesh
from crnet_jax.training.config import OptimizerConfig
from crnet_jax.training.optimizers import create_optimizer
from crnet_jax.training.schedule import create_schedule
from crnet_jax.training.step import TrainStep, create_train_state
from experiments.api import load_recipe


def test_mpii_learning_rate_halves_at_paper_epochs():
    schedule = create_schedule(load_recipe("mpii_w32").optimizer, 250, batch_size=48)
    learning_rates = [
        float(schedule.learning_rate(epoch)) for epoch in (0, 149, 150, 170, 200, 230)
    ]
    assert learning_rates == pytest.approx([3e-3 / divisor for divisor in (1, 1, 2, 4, 8, 16)])


def test_linear_schedule_warms_up_and_decays_to_zero():
    schedule = create_schedule(OptimizerConfig(decay="linear", warmup_steps=9), 100, batch_size=48)
    learning_rates = [schedule.learning_rate(step) for step in (0, 10, 50, 99)]
    assert learning_rates == pytest.approx([1e-4, 9e-4, 5e-4, 1e-5], rel=1e-4)


@pytest.mark.parametrize("is_warm_start", [False, True])
def test_settle_freezes_weights_and_averages_batch_stats(is_warm_start):
    def compute_loss(variables, batch, _rng):
        running_mean = 0.9 * variables["batch_stats"]["mean"] + 0.1 * batch.mean()
        return {"loss": variables["params"]["w"] ** 2}, {"mean": running_mean}

    config = OptimizerConfig(settle=0.5)
    mesh = create_data_mesh()
    optimizer = create_optimizer(config, HRNetConfig())
    schedule = create_schedule(config, 60, 48, is_warm_start)
    train_step = TrainStep(compute_loss, optimizer, schedule, mesh)
    variables = {"params": {"w": np.float32(1)}, "batch_stats": {"mean": np.float32(0)}}
    state = create_train_state(variables, optimizer)
    batches = np.random.default_rng(0).normal(5, 3, (60, mesh.size)).astype(np.float32)
    weights = []
    for batch in batches:
        state, _ = train_step(state, batch)
        weights.append(float(state.params["w"]))
    assert weights[28] > weights[29] == weights[-1]
    assert float(state.batch_stats["mean"]) == pytest.approx(batches[30:].mean(), rel=1e-5)
