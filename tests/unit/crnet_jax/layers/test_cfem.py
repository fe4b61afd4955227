import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax.layers.cfem import CFEM, PooledBatchNorm


@pytest.mark.parametrize(("bias", "selected_module"), [(30.0, "context"), (-30.0, "conv2")])
def test_saturated_gate_selects_global_or_local_features(bias, selected_module):
    x = jnp.asarray(np.random.default_rng(0).normal(size=(2, 6, 6, 8)), jnp.float32)
    variables = CFEM().init(jax.random.key(0), x, False)
    variables["params"]["spatial_attention"]["bias"] += bias
    y, state = CFEM().apply(variables, x, False, capture_intermediates=True)
    (features,) = state["intermediates"][selected_module]["__call__"]
    np.testing.assert_allclose(y, np.maximum(x + features, 0), atol=1e-5)


def test_pooled_batch_norm_matches_flax_for_large_batch():
    x = np.random.default_rng(0).normal(3, 2, (16, 4))
    flax_layer = nn.BatchNorm(False, momentum=0.9)
    variables = flax_layer.init(jax.random.key(0), x)
    jax.tree.map(
        lambda actual, expected: np.testing.assert_allclose(actual, expected, atol=1e-4),
        PooledBatchNorm().apply(variables, x, True, mutable=True),
        flax_layer.apply(variables, x, mutable=True),
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_pooled_batch_norm_preserves_signal_for_small_batch(batch_size):
    inputs = np.random.default_rng(1).normal(3, 2, (200, batch_size, 1))
    variables = PooledBatchNorm().init(jax.random.key(0), inputs[0], True)
    outputs = []
    for x in inputs:
        y, variables = PooledBatchNorm().apply(variables, x, True, mutable=True)
        outputs.append(y)
    assert np.corrcoef(np.ravel(inputs[50:]), np.ravel(outputs[50:]))[0, 1] > 0.9
    assert 0.7 < np.std(outputs[50:]) < 1.3
