"""The transfer of weights between bottom-up models."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.io.model_io import Model
from crnet_jax.methods.associative_embedding.config import create_higherhrnet_config
from crnet_jax.models.variables import flatten_variables
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from crnet_jax.weights.convert import convert_checkpoint
from crnet_jax.weights.torch_checkpoint import TorchCheckpoint
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api import load_recipe
from experiments.api.initialization import create_random_weights
from tests.helpers.checkpoints import HIGHER_HEAD, TINY_HRNET, create_higherhrnet_state_dict
from tests.helpers.support import PAWS, TINY_BACKBONE, compute_relative_error, create_tiny_config
from tests.helpers.warm_starts import compute_stride_4_maps

IMAGES = np.random.default_rng(0).normal(size=(2, 32, 64, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def higherhrnet():
    checkpoint = TorchCheckpoint(Path("tiny"), create_higherhrnet_state_dict())
    return convert_checkpoint(checkpoint, create_higherhrnet_config(TINY_HRNET, HIGHER_HEAD))


@pytest.mark.parametrize("train", [False, True])
def test_added_parts_preserve_source_outputs(higherhrnet, train):
    config = create_tiny_config()
    result = transfer_weights(higherhrnet, config, seed=0)
    actual = compute_stride_4_maps(config, result.variables, IMAGES, train)
    assert compute_relative_error(actual, compute_stride_4_maps(*higherhrnet, IMAGES, train)) < 1e-5
    assert result.loaded == ["backbone", "stride-4 head"]
    assert result.unused == ["stride-2 head"]


def test_same_architecture_is_loaded_unchanged():
    config = create_tiny_config()
    source = Model(config, create_random_weights(config, seed=1).variables)
    result = transfer_weights(source, config, seed=0)
    assert result.reinitialized == result.unused == []
    np.testing.assert_equal(
        flatten_variables(result.variables), flatten_variables(source.variables)
    )


@pytest.mark.parametrize("names", [PAWS, [f"marker {index}" for index in range(17)]])
def test_other_skeleton_reinitializes_heads_even_with_equal_keypoint_count(higherhrnet, names):
    target = replace(higherhrnet.config, skeleton=create_skeleton_from_names(names))
    result = transfer_weights(higherhrnet, target, seed=0)
    assert result.loaded == ["backbone"]
    assert result.reinitialized == ["stride-4 head", "stride-2 head"]
    random_params = create_random_weights(target, seed=0).variables["params"]
    expected = random_params | {"trunk": higherhrnet.variables["params"]["trunk"]}
    np.testing.assert_equal(result.variables["params"], expected)


@pytest.mark.parametrize(
    ("name", "value"), [("width", 8), ("blocks", 2), ("cfem_bottleneck", True)]
)
def test_different_backbone_is_rejected(higherhrnet, name, value):
    target = create_tiny_config(backbone=replace(TINY_BACKBONE, **{name: value}))
    with pytest.raises(InputError, match=rf"backbone of --init differs.*{name} is .*, not {value}"):
        transfer_weights(higherhrnet, target, seed=0)


@pytest.mark.parametrize(
    ("recipe_name", "width"),
    [("coco_w32", 32), ("coco_w48", 48), ("coco_hrnet_w32", 32), ("coco_higherhrnet_w48", 48)],
)
def test_coco_recipes_start_from_imagenet(recipe_name, width):
    recipe = load_recipe(recipe_name)
    assert recipe.init == "imagenet"
    assert recipe.backbone.get_imagenet_source() == f"timm/hrnet_w{width}.ms_in1k"
