"""Compares imported full-size networks with the outputs of their PyTorch implementations."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import crnet_jax
from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.io.model_io import read_model
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.sources import load_source_model
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api import load_recipe
from experiments.api.initialization import load_initial_weights
from tests.helpers.support import compute_relative_error, create_tiny_config, run_crnet, run_python
from tests.helpers.warm_starts import compute_stride_4_maps

TOLERANCE = 1e-4
IMAGES = np.random.default_rng(0).normal(size=(1, 64, 96, 3)).astype(np.float32)


def compute_backbone_features(config, variables, images):
    """Return the last feature map of the backbone, in evaluation mode."""
    module = config.backbone.build_module(jnp.float32, remat=False)
    backbone_variables = {collection: tree["trunk"] for collection, tree in variables.items()}
    return jax.jit(module.apply, static_argnums=2)(backbone_variables, images, False)[-1]


def test_imported_higherhrnet_matches_reference(parity, tmp_path):
    checkpoint, reference = parity
    assert run_crnet("import", "coco_higherhrnet_w32", checkpoint, "--out", tmp_path).json
    (coarse, fine), tags = crnet_jax.load(tmp_path, precision="float32").forward(reference["input"])
    stride_4_maps = np.concatenate([coarse, tags], axis=-1)
    assert compute_relative_error(stride_4_maps, reference["output_0"]) < TOLERANCE
    assert compute_relative_error(fine, reference["output_1"]) < TOLERANCE


def test_warm_started_crnet_matches_reference_higherhrnet(parity):
    checkpoint, reference = parity
    config = create_tiny_config(backbone=HRNetConfig(), head=HeatmapHeadConfig())
    source = load_source_model(str(checkpoint), config)
    variables = transfer_weights(source, config, seed=0).variables
    actual = compute_stride_4_maps(config, variables, reference["input"])
    expected = reference["output_0"]
    assert compute_relative_error(actual[..., :17], expected[..., :17]) < TOLERANCE
    assert compute_relative_error(actual[..., 17:], expected[..., 17:]) < TOLERANCE


@pytest.mark.parametrize(
    ("case_name", "recipe", "channel_order"),
    [
        ("simple_baseline_r50", "coco_simple_baseline_r50", "bgr"),
        ("hrnet_w32_topdown", "coco_topdown_hrnet_w32", "rgb"),
    ],
)
def test_imported_top_down_network_matches_reference(
    case_name, recipe, channel_order, parity_case, tmp_path
):
    checkpoint, reference = parity_case(case_name)
    assert run_crnet("import", recipe, checkpoint, "--out", tmp_path).json["keypoints"] == 17
    estimator = crnet_jax.load(tmp_path)
    outputs = estimator.forward(reference["input"])
    assert compute_relative_error(outputs.heatmaps[0], reference["output_0"]) < TOLERANCE
    assert outputs.tags is None
    assert estimator.config.preprocessing.channel_order == channel_order


def test_clgs_backbone_with_new_gc_blocks_matches_reference_pyconv(parity_case):
    checkpoint, reference = parity_case("pyconvhgresnet50")
    config = load_recipe("coco_clgs").create_model_config(COCO)
    weights = load_initial_weights(str(checkpoint), config, seed=0)
    features = compute_backbone_features(config, weights.variables, reference["input"])
    assert compute_relative_error(features, reference["output_0"]) < TOLERANCE
    assert weights.warm_start is None


@pytest.mark.skipif(not importlib.util.find_spec("timm"), reason="make test installs timm")
def test_imported_hrnet_backbone_matches_timm(tmp_path):
    result = run_python("-m", "tests.helpers.timm_case", tmp_path)
    assert result.status == 0, result.stderr
    checkpoint, model_directory = tmp_path / "model.safetensors", tmp_path / "imported"
    report = run_crnet("import", "coco_hrnet_w32", checkpoint, "--out", model_directory).json
    assert report["trunk_only"]

    reference = np.load(tmp_path / "case.npz")
    features = compute_backbone_features(*read_model(model_directory), reference["input"])
    assert compute_relative_error(features, reference["output"]) < TOLERANCE


def test_imagenet_hrnet_matches_timm(hub):
    hub("timm/hrnet_w18.ms_aug_in1k")
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    timm_model = timm.create_model("hrnet_w18.ms_aug_in1k", pretrained=True).eval()
    stage_outputs = []
    timm_model.stage4.register_forward_hook(
        lambda _module, _input, output: stage_outputs.append(output[0])
    )
    timm_model(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    expected = stage_outputs[0].permute(0, 2, 3, 1).detach().numpy()

    config = load_recipe("photo_crnet").create_model_config(COCO)
    variables = load_initial_weights("imagenet", config, seed=0).variables
    features = compute_backbone_features(config, variables, IMAGES)
    assert compute_relative_error(features, expected) < TOLERANCE


@pytest.mark.parametrize("depth", [18, 50])
def test_imagenet_resnet_matches_timm(depth, hub):
    hub(f"timm/resnet{depth}.a1_in1k")
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    timm_model = timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval()
    timm_features = timm_model.forward_features(torch.tensor(IMAGES).permute(0, 3, 1, 2))
    expected = timm_features.permute(0, 2, 3, 1).detach().numpy()

    config = load_recipe(f"coco_simple_baseline_r{depth}").create_model_config(COCO)
    variables = load_initial_weights("imagenet", config, seed=0).variables
    features = compute_backbone_features(config, variables, IMAGES)
    assert compute_relative_error(features, expected) < TOLERANCE
