import numpy as np
import optax

from crnet_jax.training.step import create_train_state


def test_optimizer_state_comes_from_optimizer_init():
    variables = {"params": {"kernel": np.ones(3, np.float32)}, "batch_stats": {}}
    state = create_train_state(variables, optax.scale_by_rss(initial_accumulator_value=0.25))
    assert state.optimizer.sum_of_squares["kernel"].tolist() == [0.25] * 3
