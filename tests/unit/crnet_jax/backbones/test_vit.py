"""The ViT against transformers' and timm's, with random weights."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.backbones.position_embedding import create_bicubic_matrix
from crnet_jax.backbones.vit import ViTConfig
from crnet_jax.models.variables import flatten_variables
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.sources import load_source_model
from experiments.api import TopDownRecipe
from tests.helpers.transformers_models import (
    TINY_VIT,
    randomize_weights,
    run_model,
    torch,
    transformers,
)

TINY_DINOV2 = ViTConfig(width=32, depth=2, attention_heads=4, position_grid=(4, 4))
TINY_MAE = replace(TINY_DINOV2, patch_size=16, layer_scale=False, norm_epsilon=1e-12)


def create_images(height, width):
    return np.random.default_rng(0).standard_normal((2, height, width, 3), np.float32)


def load_backbone_params(source, backbone):
    target = TopDownRecipe(backbone=backbone, input_size=112).create_model_config(COCO)
    return load_source_model(str(source), target).variables["params"]["trunk"]


def assert_features_match(source, backbone, images, expected_tokens):
    module = backbone.build_module(jnp.float32, remat=False)
    params = load_backbone_params(source, backbone)
    [features] = jax.jit(module.apply, static_argnums=2)({"params": params}, images, False)
    patch_count = features.shape[1] * features.shape[2]
    expected = expected_tokens[:, -patch_count:].reshape(features.shape)
    np.testing.assert_allclose(features, expected, atol=1e-4)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("input_size", "output_size"), [(37, 12), (37, 74), (14, 16), (4, 1)])
def test_bicubic_matrix_matches_pytorch(input_size, output_size, antialias):
    identity = torch.eye(input_size)[None, None]
    expected = torch.nn.functional.interpolate(
        identity, (output_size, input_size), mode="bicubic", antialias=antialias
    )
    actual = create_bicubic_matrix(input_size, output_size, antialias)
    np.testing.assert_allclose(actual, expected[0, 0], atol=1e-5)


@pytest.mark.parametrize("shape", [(56, 56), (84, 42)])
@pytest.mark.parametrize("register_count", [0, 3])
def test_dinov2_matches_transformers(tmp_path, register_count, shape):
    settings = TINY_VIT | {"image_size": 56, "patch_size": 14}
    if register_count:
        config = transformers.Dinov2WithRegistersConfig(num_register_tokens=3, **settings)
    else:
        config = transformers.Dinov2Config(**settings)
    model = randomize_weights(transformers.AutoModel.from_config(config))
    model.save_pretrained(tmp_path)
    images = create_images(*shape)
    backbone = replace(TINY_DINOV2, register_tokens=register_count)
    assert_features_match(tmp_path, backbone, images, run_model(model, images).last_hidden_state)


def test_timm_checkpoint_matches_timm(tmp_path):
    timm = pytest.importorskip("timm")
    model = timm.models.VisionTransformer(
        56, 14, embed_dim=32, depth=2, num_heads=4, init_values=1, reg_tokens=2, no_embed_class=True
    )
    torch.save(randomize_weights(model).state_dict(), tmp_path / "vit.pth")
    images = create_images(56, 56)
    expected = run_model(model.forward_features, images)
    backbone = replace(TINY_DINOV2, register_tokens=2)
    assert_features_match(tmp_path / "vit.pth", backbone, images, expected)


def test_mae_initializes_vitpose_backbone_with_resized_positions(tmp_path):
    config = transformers.ViTMAEConfig(
        **TINY_VIT,
        image_size=64,
        intermediate_size=128,
        decoder_hidden_size=16,
        decoder_num_hidden_layers=1,
        mask_ratio=0.0,
    )
    model = randomize_weights(transformers.ViTMAEForPreTraining(config))
    model.save_pretrained(tmp_path)
    images = create_images(64, 64)
    patch_order = torch.arange(16.0).expand(2, 16)
    expected = run_model(model.vit, images, noise=patch_order).last_hidden_state
    assert_features_match(tmp_path, TINY_MAE, images, expected)

    table = model.vit.embeddings.position_embeddings.detach()[0]
    grid = table[1:].T.reshape(1, 32, 4, 4)
    resized = torch.nn.functional.interpolate(grid, (5, 3), mode="bicubic")[0].permute(1, 2, 0)
    backbone = replace(TINY_MAE, class_token=False, position_grid=(5, 3))
    positions = load_backbone_params(tmp_path, backbone)["position_embedding"]
    np.testing.assert_allclose(positions, resized + table[0], atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_heads": 2}, "num_attention_heads=4, and the recipe's backbone has 2"),
        ({"depth": 3}, r"blocks\.2\..* is missing"),
        ({"layer_scale": False}, r"ls1\.gamma is not part of the network"),
        ({"register_tokens": 4}, "reg_token is missing"),
    ],
)
def test_checkpoint_of_another_architecture_is_rejected(tmp_path, changes, message):
    config = transformers.Dinov2Config(**TINY_VIT, image_size=56, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=message):
        load_backbone_params(tmp_path, replace(TINY_DINOV2, **changes))


def test_stochastic_depth_drops_whole_samples_only_in_training():
    module = replace(TINY_DINOV2, drop_path=0.5).build_module(jnp.float32, remat=True)
    images = np.repeat(create_images(28, 28)[:1], 64, axis=0)
    variables = jax.jit(module.init, static_argnums=2)(jax.random.key(0), images, False)
    apply = jax.jit(module.apply, static_argnums=2)

    def count_distinct_outputs(train):
        [features] = apply(variables, images, train, rngs={"dropout": jax.random.key(1)})
        rows = features.reshape(64, -1)
        is_equal = np.abs(rows[:, None] - rows).max(axis=-1) < 1e-4
        return len(np.unique(is_equal, axis=0))

    assert count_distinct_outputs(train=False) == 1
    assert count_distinct_outputs(train=True) == 4  # the last block keeps or drops its 2 branches


def test_frozen_blocks_and_embeddings_get_no_gradient_and_no_update():
    backbone = replace(TINY_DINOV2, frozen_blocks=1)
    module, images = backbone.build_module(jnp.float32, remat=False), create_images(28, 28)
    params = jax.jit(module.init, static_argnums=2)(jax.random.key(0), images, False)["params"]

    def compute_loss(params):
        return jnp.sin(module.apply({"params": params}, images, True)[0]).sum()

    gradients = flatten_variables(jax.jit(jax.grad(compute_loss))(params))
    for path, gradient in gradients.items():
        is_trained = path.startswith(("block1/", "norm/"))
        assert gradient.any() == is_trained, path
        assert backbone.get_learning_rate_scale(path) == is_trained, path


def test_width_must_be_multiple_of_head_count():
    with pytest.raises(InputError, match=r"attention_heads=6, got 100"):
        ViTConfig(width=100)
