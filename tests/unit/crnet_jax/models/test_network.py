import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import get_variable_shapes, initialize_variables
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from tests.helpers.support import (
    TINY_BACKBONE,
    TINY_CLGS,
    TINY_HEAD,
    TINY_TOP_DOWN_HEAD,
    create_tiny_config,
    create_tiny_top_down_config,
)

SKELETON = create_skeleton_from_names("abcde")
INPUT_SHAPE = (64, 96)


def trace_outputs(network):
    variables = initialize_variables(network, 0, INPUT_SHAPE)
    return jax.eval_shape(network.apply, variables, np.zeros((2, *INPUT_SHAPE, 3)))


@pytest.mark.parametrize(
    ("option", "removed_pattern"),
    [
        (None, "^$"),
        ("pyramid_stem", "/pyramid"),
        ("cfem", "/context/|_attention/"),
        ("refined", "/refined/"),
        ("tags", "^$"),
    ],
)
def test_disabled_option_removes_only_its_variables(option, removed_pattern):
    backbone = replace(TINY_BACKBONE, pyramid_stem=option != "pyramid_stem", cfem=option != "cfem")
    head = replace(TINY_HEAD, refined=option != "refined", tags=option != "tags")
    config = create_tiny_config(
        SKELETON, backbone=backbone, head=head, subpixel="dark", max_people=1
    )
    network = build_network(config, jnp.bfloat16)
    all_paths = get_variable_shapes(build_network(create_tiny_config(SKELETON)), INPUT_SHAPE)
    expected_paths = {path for path in all_paths if not re.search(removed_pattern, path)}
    assert set(get_variable_shapes(network, INPUT_SHAPE)) == expected_paths

    outputs = trace_outputs(network)
    expected_shapes = [(2, 16, 24, 5)] if option == "refined" else [(2, 16, 24, 5), (2, 64, 96, 5)]
    assert [maps.shape for maps in outputs.heatmaps] == expected_shapes
    assert (outputs.tags is None) == (option == "tags")
    assert all(maps.dtype == jnp.float32 for maps in jax.tree.leaves(outputs))


def test_crnet_rejects_size_not_multiple_of_32():
    with pytest.raises(InputError, match="multiples of 32"):
        build_network(create_tiny_config()).init(jax.random.key(0), jnp.zeros((1, 270, 270, 3)))


@pytest.mark.parametrize(
    ("backbone_changes", "skips"),
    [
        ({}, False),
        ({"global_context": "add"}, False),
        ({"block": "basic"}, True),
        ({"block": "bottleneck"}, False),
    ],
)
def test_bfloat16_resnet_returns_float32_heatmaps_at_stride_4(backbone_changes, skips):
    config = create_tiny_top_down_config(
        SKELETON,
        backbone=replace(TINY_CLGS, **backbone_changes),
        head=replace(TINY_TOP_DOWN_HEAD, skips=skips),
    )
    outputs = trace_outputs(build_network(config, jnp.bfloat16))
    assert [(maps.shape, maps.dtype) for maps in outputs.heatmaps] == [((2, 16, 24, 5), "float32")]
