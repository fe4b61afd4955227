from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import traverse_util

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.backbones.vit import ViTConfig
from crnet_jax.training.config import OptimizerConfig
from crnet_jax.training.optimizers import create_optimizer
from crnet_jax.training.step import create_train_state


def compute_first_updates(optimizer, gradients, params):
    state = create_train_state({"params": params}, optimizer).optimizer
    updates, _ = jax.jit(optimizer.update)(gradients, state, params)
    return updates


def test_rmsprop_adds_epsilon_outside_square_root():
    optimizer = create_optimizer(OptimizerConfig(name="rmsprop"), HRNetConfig())
    gradient = jnp.array([1e-5, 1.0])
    update, _ = optimizer.update(gradient, optimizer.init(gradient))
    np.testing.assert_allclose(update, gradient / (0.1 * gradient + 1e-8), rtol=1e-4)


def test_muon_keeps_singular_vectors_and_equalizes_singular_values():
    rng = np.random.default_rng(0)
    gradients = {}
    for index, shape in enumerate([(3, 3, 8, 8), (1, 1, 8, 32), (3, 3, 8, 8)]):
        column_scales = 10.0 ** (-3 * index) * np.geomspace(0.2, 1, shape[-1])
        gradients[str(index)] = rng.normal(size=shape) * column_scales
    updates = compute_first_updates(
        create_optimizer(OptimizerConfig("muon"), HRNetConfig()), gradients, gradients
    )
    for name, update in updates.items():
        matrix = gradients[name].reshape(-1, update.shape[-1])
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        rms_scale = 0.2 * max(matrix.shape) ** 0.5
        projected = left.T @ update.reshape(matrix.shape) @ right.T / rms_scale
        np.testing.assert_allclose(projected, np.diag(np.diag(projected)), atol=1e-3)
        np.testing.assert_allclose(np.diag(projected), 1, atol=0.35)


def test_muon_uses_adam_for_input_and_output_layers_and_keeps_zero_gradient():
    rng = np.random.default_rng(0)
    gradients = {
        "stem": rng.normal(size=(3, 3, 3, 8)),
        "hidden": np.zeros((3, 3, 8, 8)),
        "bias": rng.normal(size=8),
        "head": {"kernel": rng.normal(size=(1, 1, 8, 34))},
    }
    updates = compute_first_updates(
        create_optimizer(OptimizerConfig("muon"), HRNetConfig()), gradients, gradients
    )
    for update, gradient in zip(jax.tree.leaves(updates), jax.tree.leaves(gradients), strict=True):
        np.testing.assert_allclose(update, np.sign(gradient), atol=1e-3)


def test_weight_decay_applies_to_kernels_only():
    params = {"kernel": np.full((4, 4), 2.0), "scale": np.ones(4)}
    optimizer = create_optimizer(OptimizerConfig(weight_decay=0.25), HRNetConfig())
    updates = compute_first_updates(optimizer, jax.tree.map(np.zeros_like, params), params)
    assert (updates["kernel"] == 0.5).all() and not updates["scale"].any()


@dataclass(frozen=True)
class ScaledBackbone(HRNetConfig):
    def get_learning_rate_scale(self, path):
        return {"stem/kernel": 0.0, "stage/kernel": 0.5}.get(path, 1.0)


def create_random_params(seed):
    """Return three kernels of a backbone, and a kernel of the head with the path of one of them."""
    kernels = np.random.default_rng(seed).standard_normal((4, 1, 1, 4, 4), np.float32)
    stem, stage, neck, head_stem = ({"kernel": kernel} for kernel in kernels)
    return {"trunk": {"stem": stem, "stage": stage, "neck": neck}, "stem": head_stem}


@pytest.mark.parametrize("weight_decay", [0, 0.25])
@pytest.mark.parametrize("name", ["adam", "rmsprop", "muon"])
def test_backbone_scale_multiplies_updates_and_keeps_optimizer_state(name, weight_decay):
    params, gradients = create_random_params(0), create_random_params(1)
    optimizer = create_optimizer(OptimizerConfig(name, weight_decay=weight_decay), HRNetConfig())
    scaled_optimizer = create_optimizer(
        OptimizerConfig(name, weight_decay=weight_decay), ScaledBackbone()
    )

    expected, expected_state = optimizer.update(gradients, optimizer.init(params), params)
    updates, state = scaled_optimizer.update(gradients, scaled_optimizer.init(params), params)

    assert all(update.all() for update in jax.tree.leaves(expected))
    expected["trunk"]["stem"]["kernel"] *= 0  # frozen, under weight decay too
    expected["trunk"]["stage"]["kernel"] *= 0.5
    jax.tree.map(np.testing.assert_array_equal, updates, expected)
    assert jax.tree.structure(state) == jax.tree.structure(expected_state)
    jax.tree.map(np.testing.assert_array_equal, state, expected_state)


@pytest.mark.parametrize(
    ("backbone", "exponents"),
    [
        (
            ViTConfig(depth=12),
            {
                "position_embedding": 13,
                "block0/qkv/kernel": 12,
                "block11/fc1/bias": 1,
                "norm/bias": 0,
            },
        ),
        (ResNetConfig(), {"conv1/conv/kernel": 5, "stage1_block0/a": 4, "stage4_block2/a": 1}),
        (
            HRNetConfig(),
            {
                "stem/a": 5,
                "stage1_block0/a": 4,
                "transition0/a": 3,
                "transition3/a": 1,
                "stage4_module2/a": 1,
            },
        ),
    ],
)
def test_layer_decay_scales_each_layer_and_not_the_head(backbone, exponents):
    expected = {f"trunk/{path}": 0.1 * 0.5**exponent for path, exponent in exponents.items()}
    expected["head/bias"] = 1
    ones = traverse_util.unflatten_dict(dict.fromkeys(expected, np.float32(1)), sep="/")
    optimizer = create_optimizer(OptimizerConfig(backbone_scale=0.1, layer_decay=0.5), backbone)
    updates = traverse_util.flatten_dict(compute_first_updates(optimizer, ones, ones), sep="/")
    assert jax.tree.map(float, updates) == pytest.approx(expected, rel=1e-4)


def test_weight_decay_skips_embeddings_of_vit():
    names = "position_embedding", "class_token", "kernel"
    params = {"trunk": {name: np.ones((1, 4)) for name in names}}
    optimizer = create_optimizer(OptimizerConfig(weight_decay=0.25), ViTConfig())
    updates = compute_first_updates(optimizer, jax.tree.map(np.zeros_like, params), params)
    assert [name for name in names if updates["trunk"][name].any()] == ["kernel"]


def test_clipped_adamw_matches_optax():
    params = create_random_params(0)
    optimizer = create_optimizer(OptimizerConfig(weight_decay=0.1, clip_norm=1), HRNetConfig())
    reference = optax.chain(optax.clip_by_global_norm(1), optax.adamw(-1, weight_decay=0.1))
    state, reference_state = optimizer.init(params), reference.init(params)
    for seed, scale in enumerate([10, 0.01, 1], start=1):
        gradients = optax.tree.scale(scale, create_random_params(seed))
        updates, state = optimizer.update(gradients, state, params)
        expected, reference_state = reference.update(gradients, reference_state, params)
        for update, value in zip(*map(jax.tree.leaves, (updates, expected)), strict=True):
            np.testing.assert_allclose(update, value, atol=1e-5)
