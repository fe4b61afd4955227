import jax
import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from crnet_jax.methods.associative_embedding.assignment import solve_assignment


@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (12, 30)])
def test_total_cost_matches_scipy(shape):
    rng = np.random.default_rng(0)
    independent = rng.normal(size=(50, *shape))
    conflicting = 0.1 * independent + rng.normal(size=(50, 1, shape[1]))
    tied, constant = independent.round(), np.zeros((1, *shape))
    costs = np.concatenate([independent, conflicting, tied, constant], dtype=np.float32)

    assignments = np.asarray(jax.jit(jax.vmap(solve_assignment))(costs))

    for cost, columns in zip(costs, assignments, strict=True):
        assert len(set(columns)) == len(cost)
        assert columns.min() >= 0
        expected = cost[linear_sum_assignment(cost)].sum()
        assert cost[np.arange(len(cost)), columns].sum() == pytest.approx(expected, abs=1e-4)


def test_solver_terminates_on_nan_costs():
    cost = np.where(np.random.default_rng(0).random((6, 9)) < 0.5, np.nan, 1).astype(np.float32)
    assert len(set(jax.jit(solve_assignment)(cost).tolist())) == 6
