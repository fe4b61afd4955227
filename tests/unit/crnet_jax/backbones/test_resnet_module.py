import jax
import numpy as np
import pytest
import scipy.special

from crnet_jax.backbones.resnet_module import GlobalContext
from tests.helpers.support import compute_relative_error


@pytest.mark.parametrize("multiply", [True, False])
def test_global_context_matches_numpy_formula(multiply):
    rng = np.random.default_rng(0)
    block = GlobalContext(multiply)
    x = rng.normal(size=(2, 3, 5, 96)).astype(np.float32)
    shapes = jax.eval_shape(block.init, jax.random.key(0), x)["params"]
    params = jax.tree.map(lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(np.float32), shapes)

    attention = scipy.special.softmax(x @ params["attention"]["kernel"], axis=(1, 2))
    y = (attention * x).sum(axis=(1, 2)) @ params["reduce"]["kernel"] + params["reduce"]["bias"]
    assert y.shape == (2, 96 // 16)
    y = (y - y.mean(1, keepdims=True)) / np.sqrt(y.var(1, keepdims=True) + 1e-5)
    y = np.maximum(y * params["norm"]["scale"] + params["norm"]["bias"], 0)
    y = (y @ params["expand"]["kernel"] + params["expand"]["bias"])[:, None, None]
    expected = 2 * x * scipy.special.expit(y) if multiply else x + y
    assert compute_relative_error(jax.jit(block.apply)({"params": params}, x), expected) < 1e-5
