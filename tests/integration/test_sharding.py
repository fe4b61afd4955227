"""The partitioning of a small network. tests/slow/test_multi_device.py has the slower cases."""

from experiments.api import load_recipe
from tests.helpers.partitioned_case import (
    TINY_HRNET_OVERRIDES,
    assert_lowers_for_256_accelerators,
)


def test_small_crnet_lowers_for_256_accelerators(tmp_path):
    recipe = load_recipe("coco_w48", TINY_HRNET_OVERRIDES, precision="bfloat16")
    assert_lowers_for_256_accelerators(recipe, tmp_path)
