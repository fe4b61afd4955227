"""`crnet info`, `crnet import` and `--init` for the top-down networks."""

from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from crnet_jax import InputError
from crnet_jax.config import CropPreprocessing
from crnet_jax.io.model_io import Model, read_config
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.skeleton import derive_skeleton
from crnet_jax.weights.warm_start import transfer_weights
from experiments.api.initialization import create_random_weights, load_initial_weights
from tests.helpers.checkpoints import (
    TINY_HRNET,
    TINY_RESNET,
    add_key_prefixes,
    create_classifier_state_dict,
    create_higherhrnet_state_dict,
    create_mmpose_wrapper,
    create_state_dict,
    get_simple_baseline_shapes,
    save_pth,
)
from tests.helpers.support import (
    PAWS,
    TINY_CLGS,
    TINY_RESNET_FLAGS,
    TINY_TOP_DOWN_HEAD,
    create_tiny_top_down_config,
    run_crnet,
    write_dataset,
)


def load_from_state_dict(state_dict, directory, config):
    path = directory / "weights.safetensors"
    safetensors.numpy.save_file(state_dict, path)
    return load_initial_weights(str(path), config, seed=0)


def get_stem_kernel(weights):
    """Return the first kernel of a ResNet, in PyTorch's axis order."""
    return weights.variables["params"]["trunk"]["conv1"]["conv"]["kernel"].transpose(3, 2, 0, 1)


@pytest.mark.parametrize(
    ("recipe", "million_parameters", "gmacs"),
    [
        ("coco_clgs_no_gc", 33.7, 5.9),
        ("coco_clgs", 36.2, 5.9),
        ("coco_simple_baseline_r50", 34, 5.4),
    ],
)
def test_parameter_count_and_gmacs_match_paper(recipe, million_parameters, gmacs):
    info = run_crnet("info", recipe).json
    assert info["params"] / 1e6 == pytest.approx(million_parameters, abs=0.05)
    assert info["gmacs"] == pytest.approx(gmacs, abs=0.05)


def test_clgs_error_gives_url_of_imagenet_weights(tmp_path):
    data = write_dataset(tmp_path)
    result = run_crnet("train", "coco_clgs", "--data", data, "--workdir", tmp_path / "run")
    result.assert_fails_with("iduta/pyconv", "https://", "--init FILE", "--init none")
    assert not (tmp_path / "run").exists()


def test_mmpose_checkpoint_sets_rgb_and_crop_size(tmp_path):
    state_dict = create_state_dict(get_simple_baseline_shapes())
    path = save_pth(
        tmp_path / "weights.pth",
        add_key_prefixes(state_dict, "backbone.", "keypoint_head."),
        create_mmpose_wrapper("image_size=[288, 384]"),
    )

    def import_preprocessing(name, *flags):
        command = "import", "coco_simple_baseline_r50", path, *TINY_RESNET_FLAGS, *flags
        report = run_crnet(*command, "--out", tmp_path / name).json
        return read_config(tmp_path / report["model"]).preprocessing

    assert import_preprocessing("default") == CropPreprocessing(384, input_width=288)
    flags = "--channel-order", "bgr", "--input-size", 256, "--input-width", 256
    expected = CropPreprocessing(256, channel_order="bgr", input_width=256)
    assert import_preprocessing("overridden", *flags) == expected
    run_crnet("import", "coco_clgs", path, "--out", tmp_path / "clgs").assert_fails_with("--init")


def test_warm_start_converts_bgr_weights_to_rgb(tmp_path):
    state_dict = create_state_dict(get_simple_baseline_shapes())
    config = create_tiny_top_down_config(backbone=TINY_RESNET)
    weights = load_from_state_dict(state_dict, tmp_path, config)
    np.testing.assert_array_equal(get_stem_kernel(weights), state_dict["conv1.weight"][:, ::-1])
    assert weights.warm_start.sigma == 2


def test_bgr_backbone_is_converted_when_its_head_is_discarded(tmp_path):
    state_dict = create_state_dict(get_simple_baseline_shapes(keypoint_count=16))
    config = create_tiny_top_down_config(backbone=TINY_RESNET)
    weights = load_from_state_dict(state_dict, tmp_path, config)
    np.testing.assert_array_equal(get_stem_kernel(weights), state_dict["conv1.weight"][:, ::-1])
    assert weights.warm_start is None


def test_resnet_classifier_keeps_rgb(tmp_path):
    shapes = {
        key: shape
        for key, shape in get_simple_baseline_shapes().items()
        if not key.startswith(("deconv_", "final_"))
    }
    state_dict = create_state_dict(shapes | {"fc.weight": (10, 128), "fc.bias": (10,)})
    config = create_tiny_top_down_config(backbone=TINY_RESNET)
    weights = load_from_state_dict(state_dict, tmp_path, config)
    np.testing.assert_array_equal(get_stem_kernel(weights), state_dict["conv1.weight"])


@pytest.mark.parametrize(
    ("keypoint_names", "changes", "expected_parts"),
    [
        (COCO.names, {}, []),
        (PAWS, {}, ["stride-4 head"]),
        (COCO.names, {"backbone": replace(TINY_CLGS, global_context="add")}, ["GC blocks"]),
        (
            COCO.names,
            {"head": replace(TINY_TOP_DOWN_HEAD, skips=True)},
            ["transposed convolutions", "stride-4 head"],
        ),
    ],
)
def test_only_incompatible_parts_are_reinitialized(keypoint_names, changes, expected_parts):
    source_config = create_tiny_top_down_config()
    source = Model(source_config, create_random_weights(source_config, seed=1).variables)
    target = create_tiny_top_down_config(derive_skeleton(keypoint_names), **changes)
    assert transfer_weights(source, target, seed=0).reinitialized == expected_parts


@pytest.mark.parametrize(
    "create_checkpoint", [create_higherhrnet_state_dict, create_classifier_state_dict]
)
def test_top_down_hrnet_loads_backbone_of_any_hrnet(create_checkpoint, tmp_path, capsys):
    state_dict = create_checkpoint()
    load_from_state_dict(state_dict, tmp_path, create_tiny_top_down_config(backbone=TINY_HRNET))
    assert "newly initialized: stride-4 head" in capsys.readouterr().err
    with pytest.raises(InputError, match="does not fit"):
        load_from_state_dict(state_dict, tmp_path, create_tiny_top_down_config())
