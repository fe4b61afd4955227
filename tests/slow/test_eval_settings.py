"""`crnet eval` with settings that each compile the bottom-up model again."""

import pytest

from tests.helpers.eval_datasets import write_mixed_shape_dataset
from tests.helpers.support import run_crnet, run_python


@pytest.fixture
def data(model, tmp_path):
    return write_mixed_shape_dataset(model / "figures", tmp_path)


def test_report_is_independent_of_batch_size_and_device_count(model, data):
    command = "eval", model, "--data", data, "--precision", "float32"
    expected = run_crnet(*command, "--batch-size", 1).json
    result = run_python("-m", "experiments", *command, "--batch-size", 4, "--json", device_count=2)
    assert result.json == expected


@pytest.mark.parametrize(
    "flags", [["--scales", 0.75, 1, 1.5], ["--precision", "bfloat16", "--no-flip"]]
)
def test_multi_scale_and_bfloat16_eval_reach_minimum_ap(model, data, flags):
    assert run_crnet("eval", model, "--data", data, *flags).json["AP"] > 0.3
