import re

import pytest

from crnet_jax import InputError
from crnet_jax.training.batch_layout import BatchLayout
from crnet_jax.training.config import IntervalConfig, OptimizerConfig


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimizer.learning_rate", 0),
        ("optimizer.learning_rate", float("nan")),
        ("optimizer.reference_batch", 0),
        ("optimizer.weight_decay", 1.5),
        ("optimizer.drops", [0.5, 1]),
        ("optimizer.drop_factor", 0),
        ("optimizer.warmup_steps", -1),
        ("optimizer.settle", 0.6),
        ("every.log", 0),
        ("every.checkpoint", 0),
        ("every.minutes", 0),
        ("every.snapshot", 0),
        ("every.validate", -1),
    ],
)
def test_config_error_names_parameter_and_value(name, value):
    prefix, _, field_name = name.partition(".")
    config_class = {"optimizer": OptimizerConfig, "every": IntervalConfig}[prefix]
    with pytest.raises(InputError, match=f"^{name} must .*, got {re.escape(str(value))}$"):
        config_class(**{field_name: value})


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (BatchLayout(4, hosts=3, devices=4), "device_count=4 is not divisible by host_count=3"),
        (BatchLayout(4, 1, devices=3), "device_count=3; use --batch-size 6, or 1, 2 or 4 devices"),
        (BatchLayout(4, 1, 1, 3), "accumulate=3; use --batch-size 6, or --accumulate 1, 2 or 4"),
    ],
)
def test_indivisible_batch_layout_is_rejected(layout, message):
    with pytest.raises(InputError, match=message):
        layout.check_divisibility()
