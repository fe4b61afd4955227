"""The training step on several devices. tests/integration/test_sharding.py has a quick case."""

import json

import numpy as np
import pytest

from experiments.api import load_recipe
from tests.helpers.partitioned_case import (
    TINY_HRNET_BACKBONE_OVERRIDES,
    TINY_HRNET_OVERRIDES,
    TINY_RESNET_OVERRIDES,
    assert_lowers_for_256_accelerators,
)
from tests.helpers.support import run_python, write_dataset


@pytest.mark.parametrize("recipe_name", ["coco_w48", "coco_clgs"])
def test_full_size_models_lower_for_256_accelerators(tmp_path, recipe_name):
    assert_lowers_for_256_accelerators(load_recipe(recipe_name, precision="bfloat16"), tmp_path)


def test_instance_heatmaps_lower_for_256_accelerators(tmp_path):
    recipe = load_recipe("coco_w32_cid", TINY_HRNET_BACKBONE_OVERRIDES, precision="bfloat16")
    assert_lowers_for_256_accelerators(recipe, tmp_path)


@pytest.mark.parametrize(
    ("recipe_name", "overrides"),
    [
        ("coco_w48", TINY_HRNET_OVERRIDES | {"accumulate": 2, "remat": True}),
        ("coco_w32_cid", TINY_HRNET_BACKBONE_OVERRIDES),
        ("coco_clgs", TINY_RESNET_OVERRIDES),
    ],
    ids=["coco_w48", "coco_w32_cid", "coco_clgs"],
)
def test_devices_exchange_only_gradients_and_statistics(tmp_path, recipe_name, overrides):
    overrides_json = json.dumps(overrides | {"input_size": 1024, "batch_size": 8})
    arguments = write_dataset(tmp_path), recipe_name, overrides_json
    summary = run_python("-m", "tests.helpers.partitioned_case", *arguments, device_count=4).json
    assert summary["gradient"]["types"] == ["all-reduce"]
    # The upper bound is the size of one sample's five stride-4 heatmaps.
    assert 0.5 * summary["variable_count"] < summary["gradient"]["element_count"] < 5 * 256 * 192
    assert summary["update"] == summary["inference"] == {"types": [], "element_count": 0}


def test_step_on_four_devices_equals_step_on_one(tmp_path):
    """The loss and BN statistics agree within 1e-5, and each gradient within 1e-3 of its norm."""
    batch_size = 16  # test_distributed.py has a batch below the threshold in pooled BN
    results = {}
    for device_count in (1, 4):
        path = tmp_path / f"{device_count}.npz"
        run = run_python(
            "-m", "tests.helpers.step_case", path, batch_size, device_count=device_count
        )
        assert run.status == 0, run.stderr
        results[device_count] = dict(np.load(path))
        assert results[device_count].pop("device_count") == device_count
    gradient_norm = results[1]["metrics/gradient_norm"]
    assert results[1].pop("metrics/finite") and gradient_norm > 0

    for name, expected in results[1].items():
        error = np.linalg.norm(results[4][name] - expected)
        norm = np.linalg.norm(expected)
        if name.startswith("gradients"):
            # The absolute tolerance is for gradients that BN cancels, which are rounding error.
            assert error <= 1e-3 * norm + 1e-6 * gradient_norm, name
        else:
            # Some means are of features that BN has centered, so they are zero up to rounding.
            assert error <= 1e-5 * norm + 1e-7, name
