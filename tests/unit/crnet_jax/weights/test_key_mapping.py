"""The PyTorch keys and shapes of the full-size networks, without a forward pass."""

import json

import pytest

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import get_variable_shapes
from crnet_jax.weights.key_mapping import get_torch_axes, normalize_torch_key, to_torch_key
from crnet_jax.weights.model_zoo import PRETRAINED_MODELS
from experiments.api import load_recipe
from tests.helpers.checkpoints import (
    get_higherhrnet_shapes,
    get_simple_baseline_shapes,
    get_top_down_hrnet_shapes,
)
from tests.helpers.support import create_tiny_config


@pytest.fixture
def read_reference_shapes(real_data):
    """A function from a parity case's name to the shapes in its authors' `state_dict`."""

    def read_shapes(case_name):
        path = real_data.parent / "parity" / f"{case_name}.keys.json"
        if not path.is_file():
            pytest.skip(f"{path} does not exist")
        return {key: tuple(shape) for key, shape in json.loads(path.read_text()).items()}

    return read_shapes


def get_torch_shapes(config):
    shapes = get_variable_shapes(build_network(config), config.preprocessing.input_shape)
    torch_shapes = {
        to_torch_key(config, path): tuple(
            shape[axis] for axis in get_torch_axes(config, path, len(shape))
        )
        for path, shape in shapes.items()
    }
    assert len(torch_shapes) == len(shapes), "two variables have the same key"
    return torch_shapes


def remove_keys(shapes, *fragments):
    return {
        key: shape
        for key, shape in shapes.items()
        if not any(fragment in key for fragment in fragments)
    }


@pytest.mark.parametrize(
    ("case_name", "model_name"),
    [
        ("higherhrnet_w32", "higherhrnet-w32-coco"),
        ("hrnet_w32_topdown", "topdown-hrnet-w32-coco"),
        ("simple_baseline_r50", "simple-baseline-r50-coco"),
    ],
)
def test_pose_network_keys_match_reference(read_reference_shapes, case_name, model_name):
    reference = remove_keys(read_reference_shapes(case_name), "num_batches_tracked")
    expected = {
        key.replace("final_layer.", "final_layers.0."): shape for key, shape in reference.items()
    }
    assert list(map(normalize_torch_key, reference)) == list(expected)
    assert get_torch_shapes(PRETRAINED_MODELS[model_name].config) == expected


def test_pyconv_backbone_keys_match_reference(read_reference_shapes):
    expected = remove_keys(read_reference_shapes("pyconvhgresnet50"), "num_batches_tracked", "fc.")
    shapes = get_torch_shapes(load_recipe("coco_clgs_no_gc").create_reference_config())
    assert remove_keys(shapes, "deconv_layers", "final_layers") == expected


@pytest.mark.parametrize(
    ("case_name", "shapes"),
    [
        ("higherhrnet_w32", get_higherhrnet_shapes(HRNetConfig())),
        ("hrnet_w32_topdown", get_top_down_hrnet_shapes(HRNetConfig())),
        ("simple_baseline_r50", get_simple_baseline_shapes(ResNetConfig(), head_width=256)),
    ],
)
def test_checkpoint_helpers_match_reference_at_full_size(read_reference_shapes, case_name, shapes):
    assert shapes == read_reference_shapes(case_name)


@pytest.mark.parametrize(
    ("path", "rank", "expected"),
    [
        ("params/trunk/conv1/conv/kernel", 4, (3, 2, 0, 1)),
        ("params/up0/conv/kernel", 4, (2, 3, 0, 1)),
        ("params/higher/up/conv/kernel", 4, (2, 3, 0, 1)),
        ("params/trunk/up0/kernel", 4, (3, 2, 0, 1)),
        ("params/trunk/mlp/up/kernel", 2, (1, 0)),
        ("params/trunk/position_embedding", 3, (0, 1, 2)),
    ],
)
def test_torch_axes_depend_on_layer_type(path, rank, expected):
    assert get_torch_axes(create_tiny_config(), path, rank) == expected
