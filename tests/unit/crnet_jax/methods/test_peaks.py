import jax.numpy as jnp

from crnet_jax.methods.peaks import find_peaks


def test_plateau_gives_one_peak():
    heatmaps = jnp.zeros((1, 8, 8)).at[0, 3:5, 3:5].set(1)
    scores, _ = find_peaks(heatmaps, 5)
    assert (scores > 0).sum() == 1
