import numpy as np

from crnet_jax.training.config import OptimizerConfig
from crnet_jax.training.schedule import create_schedule


def test_default_learning_rates_match_crnet_paper():
    schedule = create_schedule(OptimizerConfig(), step_count=300, batch_size=48)
    learning_rates = [schedule.learning_rate(step) for step in (0, 199, 200, 259, 260, 299)]
    np.testing.assert_allclose(learning_rates, [1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5], rtol=1e-6)


def test_larger_batch_warms_up_to_higher_learning_rate():
    schedule = create_schedule(OptimizerConfig(), step_count=10_000, batch_size=192)
    learning_rates = [schedule.learning_rate(step) for step in (0, 250, 500)]
    np.testing.assert_allclose(learning_rates, [4e-6, 1e-3, 2e-3], rtol=0.01)
