"""At XLA's default precision, accelerators round the operands of a float32 product."""

import re

import pytest

from crnet_jax import runtime
from experiments.api import load_recipe
from tests.helpers.partitioned_case import (
    TINY_HRNET_BACKBONE_OVERRIDES,
    TINY_HRNET_OVERRIDES,
    TINY_RESNET_OVERRIDES,
    trace_train_step,
)
from tests.helpers.support import read_coco, write_dataset

NETWORK_OVERRIDES = {
    "coco_w32": TINY_HRNET_OVERRIDES,
    "coco_w32_fast": TINY_HRNET_BACKBONE_OVERRIDES,
    "coco_clgs": TINY_RESNET_OVERRIDES,
}


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("recipe_name", NETWORK_OVERRIDES)
def test_float32_products_are_lowered_at_highest_precision(tmp_path, recipe_name, precision):
    overrides = NETWORK_OVERRIDES[recipe_name]
    recipe = load_recipe(recipe_name, overrides, input_size=64, batch_size=4, precision=precision)
    dataset = read_coco(write_dataset(tmp_path))
    programs = trace_train_step(recipe, dataset, runtime.create_data_mesh())
    text = "".join(
        program.lower(lowering_platforms=("tpu",)).as_text()
        for program in (programs.gradient, programs.update)
    )
    products = re.findall(r"stablehlo\.(?:convolution|dot_general).*", text)
    float32_products = [line for line in products if "bf16" not in line]
    assert float32_products and all("HIGHEST" in line for line in float32_products)
    assert (len(float32_products) == len(products)) == (precision == "float32")
