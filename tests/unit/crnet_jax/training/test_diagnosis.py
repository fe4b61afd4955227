import contextlib
import io

import pytest

from crnet_jax.methods.base import create_method
from crnet_jax.training.diagnosis import DiagnosisCallback
from tests.helpers.support import create_tiny_config


def list_warnings(get_separated_fraction, pairs_per_image=2.0, first_step=0):
    """Return what a run of 1,000 steps logs, whose metrics are reported every 50 steps."""
    callback = DiagnosisCallback(create_method(create_tiny_config()), step_count=1000, batch_size=4)
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        callback.on_train_start(first_step, {})
        for step in range(first_step + 50, 1001, 50):
            metrics = {
                "train/loss": 1,
                "train/instance_pairs": pairs_per_image,
                "train/separated_pairs": pairs_per_image * get_separated_fraction(step),
            }
            callback.on_metrics(step, metrics)
            callback.on_metrics(step, {"validation/AP": 0.1})
    return stderr.getvalue().splitlines()


@pytest.mark.parametrize(("first_step", "expected_steps"), [(0, [500, 750, 1000]), (800, [1000])])
def test_collapsed_tags_are_reported_after_each_later_quarter(first_step, expected_steps):
    warnings = list_warnings(lambda _: 0.02, first_step=first_step)
    for warning, step in zip(warnings, expected_steps, strict=True):
        assert f"step {step}: the tags have collapsed: only 2% of the pairs" in warning


def test_tags_that_separate_after_first_quarter_are_not_reported():
    assert list_warnings(lambda step: 0.6 if step > 250 else 0) == []


def test_data_with_single_instances_is_not_reported():
    assert list_warnings(lambda _: 0, pairs_per_image=0) == []
