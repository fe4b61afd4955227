"""Every registered backbone works with every registered method."""

from dataclasses import dataclass, replace

import flax.linen as nn
import jax
import numpy as np
import pytest

import crnet_jax
from crnet_jax.backbones.base import BACKBONES, Backbone, FeatureInfo
from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.backbones.vit import ViTConfig
from crnet_jax.io.model_io import save_model
from crnet_jax.methods.base import METHODS
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import flatten_variables
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.training.loss import NetworkLoss
from experiments.api import BottomUpRecipe, InstanceHeatmapRecipe, TopDownRecipe
from experiments.api.initialization import create_random_weights, load_initial_weights
from experiments.api.training_task import create_recipe_transform
from input_pipeline.formats.registry import open_dataset
from tests.helpers.support import write_dataset


def list_builtin_names(registry):
    """A new built-in needs an entry in `SMALL_BACKBONES` or `RECIPE_CLASSES`."""
    names = registry.list_names()
    return [name for name in names if registry.get_class(name).__module__.startswith("crnet_jax.")]


class PatchEncoder(nn.Module):
    """Like a ViT: stride 14, no batch statistics, a custom RNG stream and bias initializer."""

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(6, (14, 14), 14, bias_init=nn.initializers.constant(-4.6), name="embed")(images)
        x = nn.Dropout(0.5, deterministic=not train, rng_collection="drop_path")(x)
        return [nn.LayerNorm()(x)]


@BACKBONES.register("test_patches")
@dataclass(frozen=True)
class PatchBackbone(Backbone):
    declared_channel_count: int = 6

    @property
    def feature_info(self):
        return (FeatureInfo(self.declared_channel_count, 14),)

    def build_module(self, dtype, remat):
        return PatchEncoder()


SMALL_BACKBONES = {
    "hrnet": HRNetConfig(4, 4, (1,), 1, cfem=False),
    "resnet": ResNetConfig("basic", (1, 1, 1, 1), 4),
    "vit": ViTConfig(8, 2, 2, position_grid=(3, 3), register_tokens=1, drop_path=0.1),
    "test_patches": PatchBackbone(),
}
RECIPE_CLASSES = {
    "associative_embedding": BottomUpRecipe,
    "instance_heatmap": InstanceHeatmapRecipe,
    "topdown_heatmap": TopDownRecipe,
}


def create_small_recipe(backbone, method="topdown_heatmap"):
    recipe_class = RECIPE_CLASSES[method]
    head = replace(recipe_class().head, head_widths=(4, 4, 4), skips=True)
    if method == "associative_embedding":
        head = replace(head, refined=False)
    size = 56 if backbone.size_multiple == 14 else 64
    return recipe_class(method=method, backbone=backbone, head=head, input_size=size)


@pytest.mark.parametrize("method", list_builtin_names(METHODS))
@pytest.mark.parametrize("backbone", [*list_builtin_names(BACKBONES), "test_patches"])
def test_backbone_trains_saves_and_predicts_with_method(tmp_path, backbone, method):
    recipe = create_small_recipe(SMALL_BACKBONES[backbone], method)
    dataset = open_dataset(write_dataset(tmp_path / "data"), "train")
    transform = create_recipe_transform(recipe, dataset)
    config = transform.method.config
    batch = transform.create_stream(seed=0).batch(2)[0].sample
    variables = create_random_weights(config, seed=0).variables

    def compute_loss(params):
        loss = NetworkLoss(build_network(config), recipe.loss)
        return loss(variables | {"params": params}, batch, jax.random.key(0))[0]["loss"]

    loss, gradients = jax.jit(jax.value_and_grad(compute_loss))(variables["params"])
    assert 0 < loss < np.inf
    for path, gradient in flatten_variables(gradients).items():
        assert np.isfinite(gradient).all(), path
        assert gradient.any() or not path.endswith("kernel"), path

    save_model(tmp_path / "model", config, variables)
    estimator = crnet_jax.load(tmp_path / "model")
    assert estimator.config == config
    warm_start = load_initial_weights(str(tmp_path / "model"), config, seed=1)
    jax.tree.map(np.testing.assert_array_equal, warm_start.variables, variables)

    image = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8)
    if config.requires_boxes:
        poses = estimator(image, boxes=[[5, 5, 50, 55]])
    else:
        poses = crnet_jax.load(tmp_path / "model", threshold=0)(image)
    assert len(poses) >= 1
    assert poses.keypoints.shape[1:] == (5, 2)
    assert ((poses.keypoints >= -0.5) & (poses.keypoints <= [79.5, 59.5])).all()


def test_custom_initializer_runs():
    config = create_small_recipe(PatchBackbone()).create_model_config(COCO)
    params = create_random_weights(config, seed=0).variables["params"]
    np.testing.assert_allclose(params["trunk"]["embed"]["bias"], -4.6)


def test_wrong_feature_info_is_rejected():
    config = create_small_recipe(PatchBackbone(declared_channel_count=7)).create_model_config(COCO)
    with pytest.raises(
        crnet_jax.InputError, match=r"PatchBackbone.*\(1, 4, 4, 7\).*\(1, 4, 4, 6\)"
    ):
        create_random_weights(config, seed=0)


def test_input_size_must_be_multiple_of_backbone_stride():
    with pytest.raises(crnet_jax.InputError, match=r"multiple of 28 .*got 64; the nearest is 56"):
        TopDownRecipe(backbone=PatchBackbone(), input_size=64)


def test_unregistered_backbone_subclass_is_rejected():
    subclass = dataclass(frozen=True)(type("WiderHRNet", (HRNetConfig,), {}))
    with pytest.raises(crnet_jax.InputError, match="WiderHRNet is not registered"):
        BottomUpRecipe(backbone=subclass())
