"""Range checks for config fields. Each error names the parameter and its value."""

import math

from crnet_jax.errors import check_input


def check_range(name: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Raise `InputError` unless `value` is None, or finite and in [`low`, `high`]."""
    expected = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
    check_input(value != math.inf, f"{name} must be finite, got {value}")
    check_input(
        value is None or low <= value <= high,
        f"{name} must be {expected}, got {value}",
    )


def check_positive(name: str, value: float) -> None:
    """Raise `InputError` unless `value` is finite and greater than 0."""
    check_input(value != math.inf, f"{name} must be finite, got {value}")
    check_input(value > 0, f"{name} must be greater than 0, got {value}")
