"""Checkpoints of CID, against MMPose's outputs for the same weights. See tests/data/README.md."""

import re
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from crnet_jax.io.model_io import read_model
from crnet_jax.methods.base import create_method
from crnet_jax.models.network import build_network
from crnet_jax.structures.known_skeletons import COCO, create_skeleton_from_names
from crnet_jax.weights.sources import load_source_model
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api import load_recipe
from experiments.api.initialization import apply_init_shape
from tests.helpers.checkpoints import create_cid_state_dict
from tests.helpers.support import PAWS, ROOT, run_crnet

REFERENCE = np.load(ROOT / "tests" / "data" / "cid_reference.npz")
IMAGES = np.random.default_rng(0).normal(size=(1, 64, 96, 3)).astype(np.float32)
BACKBONE_OVERRIDES = {"network.width": 4, "network.stage_modules": (1, 1, 1), "network.blocks": 1}
NETWORK_FLAGS = (
    *("--network.width", 4, "--network.stage-modules", 1, 1, 1, "--network.blocks", 1),
    *("--network.instance-width", 8, "--input-size", 64),
)


def import_state_dict(state_dict, directory):
    save_file(state_dict, path := directory.with_suffix(".safetensors"))
    assert run_crnet("import", "coco_hrnet_w32_cid", path, "--out", directory, *NETWORK_FLAGS).json
    return directory


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return import_state_dict(create_cid_state_dict(), tmp_path_factory.mktemp("cid") / "model")


@pytest.fixture(scope="module")
def view_outputs(model_directory):
    """The network's outputs for the image, and for the flipped image."""
    config, variables = read_model(model_directory)
    forward = jax.jit(build_network(config).apply)
    return forward(variables, IMAGES), forward(variables, IMAGES[:, :, ::-1])


def assert_heatmaps_match_reference(batch_outputs):
    outputs = jax.tree.map(lambda x: x[0], batch_outputs)
    whole_image = outputs.heatmaps[0].transpose(2, 0, 1)
    np.testing.assert_allclose(whole_image[-2:], REFERENCE["whole_image_heatmaps"], atol=1e-5)
    cell = np.array(np.unravel_index(whole_image[-1].argmax(), whole_image[-1].shape)[::-1])
    np.testing.assert_allclose(outputs.predict_instance(cell)[:3], REFERENCE["heatmaps"], atol=1e-5)


def test_heatmaps_match_mmpose(view_outputs):
    assert_heatmaps_match_reference(view_outputs[0])


@pytest.mark.parametrize("case", ["plain", "flip"])
def test_poses_match_mmpose(model_directory, view_outputs, case):
    config = read_model(model_directory).config
    method = create_method(config.with_decoder(flip=case == "flip", nms_threshold=1))
    outputs = method.merge_flipped(*view_outputs) if case == "flip" else view_outputs[0]
    poses = jax.jit(method.decode)(outputs, np.array([[64.0, 96.0]]))

    # MMPose adds half a stride to x also with the flip test, in which the two offsets cancel.
    all_keypoints = poses.keypoints[0] + np.array([0.5 * (case == "flip"), 0])
    for keypoints, scores in zip(
        REFERENCE[f"{case}_keypoints"], REFERENCE[f"{case}_scores"], strict=True
    ):
        slot = np.abs(poses.keypoint_scores[0] - scores).sum(axis=1).argmin()
        np.testing.assert_allclose(poses.keypoint_scores[0, slot], scores, atol=1e-5)
        # MMPose omits the quarter offset near the border.
        is_interior = ((keypoints > 8) & (keypoints < [92, 60])).all(axis=1)
        errors = np.abs(all_keypoints[slot] - keypoints).max(axis=1)
        assert errors[is_interior].max() < 1e-4
        assert errors.max() <= 1


def test_original_layer_names_load(tmp_path, model_directory):
    """MMPose renames these when it loads the checkpoints that it converted from the authors'."""
    replacements = {
        r"(iia|gfd)_module\.": "",
        "keypoint_root_conv": "keypoint_center_conv",
        r"(c)hannel_attention|(s)patial_attention": r"\1\2_attn",
        "fuse_attention": "fuse_attn",
    }
    state_dict = create_cid_state_dict()
    for pattern, replacement in replacements.items():
        state_dict = {re.sub(pattern, replacement, key): x for key, x in state_dict.items()}
    actual = read_model(import_state_dict(state_dict, tmp_path / "model"))
    jax.tree.map(
        np.testing.assert_array_equal, actual.variables, read_model(model_directory).variables
    )


@pytest.mark.parametrize(
    ("recipe_name", "skeleton", "loaded_head_parts"),
    [
        ("coco_w32", COCO, set()),
        ("coco_hrnet_w32_cid", COCO, {"instance features", "center and keypoint heads"}),
        ("coco_w32_cid", create_skeleton_from_names(PAWS), {"instance features"}),
    ],
)
def test_checkpoint_warm_starts_recipe(model_directory, recipe_name, skeleton, loaded_head_parts):
    recipe = load_recipe(recipe_name, BACKBONE_OVERRIDES, input_size=64)
    if loaded_head_parts:
        recipe = recipe.with_overrides({"network.instance_width": 8})
    config = recipe.create_model_config(skeleton)
    source = load_source_model(str(model_directory.with_suffix(".safetensors")), config)
    result = transfer_weights(source, config, seed=0)
    assert set(result.loaded) - config.backbone.added_parts.keys() == {
        "backbone",
        *loaded_head_parts,
    }
    np.testing.assert_array_equal(
        result.variables["params"]["trunk"]["stem"]["conv1"]["conv"]["kernel"],
        create_cid_state_dict()["backbone.conv1.weight"].transpose(2, 3, 1, 0),
    )


def test_backbone_with_one_branch_ignores_head_of_checkpoint(model_directory):
    recipe = load_recipe("coco_w32_cid", BACKBONE_OVERRIDES | {"network.all_branches": False})
    path = model_directory.with_suffix(".safetensors")
    assert load_source_model(str(path), recipe.create_model_config(COCO)).config.trunk_only


def test_warm_started_crnet_predicts_as_checkpoint(model_directory):
    recipe = load_recipe("coco_w32_cid", BACKBONE_OVERRIDES | {"network.instance_width": 8})
    config = recipe.create_model_config(COCO)
    result = transfer_weights(read_model(model_directory), config, seed=0)
    assert "keypoint prior" in result.reinitialized and "pyramid stem" in result.reinitialized
    assert_heatmaps_match_reference(jax.jit(build_network(config).apply)(result.variables, IMAGES))


def test_finetune_cid_adds_prior_to_network_of_init(model_directory):
    recipe = apply_init_shape(load_recipe("finetune_cid", init=str(model_directory)), None)
    config = read_model(model_directory).config
    assert recipe.create_model_config(COCO) == replace(
        config,
        head=replace(config.head, keypoint_prior=True),
        decoder=recipe.decoder,
        heatmaps=replace(config.heatmaps, offset=(0, 0)),
        category_ids=(),
    )


def test_finetune_names_recipe_for_method_of_init(model_directory):
    with pytest.raises(ValueError, match="finetune_cid instance_heatmap models"):
        apply_init_shape(load_recipe("finetune", init=str(model_directory)), None)
