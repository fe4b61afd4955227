"""Comparison of nested settings dictionaries by dotted name, such as `optimizer.learning_rate`."""

from collections.abc import Iterator
from typing import Any

import msgspec


def find_differences(
    stored: dict[str, Any], current: dict[str, Any], defaults: dict[str, Any] | None = None
) -> Iterator[tuple[str, Any, Any]]:
    """Find the stored settings whose current value is different.

    Args:
        stored: the settings to compare against, such as those of an earlier run.
        current: the settings in effect.
        defaults: the values to assume for current settings that `stored` lacks because an older
            release wrote it. A setting that is in neither is not compared.

    Yields:
        The dotted name, the stored value and the current value, which is None if it is missing.
    """
    current_values = flatten_settings(current)
    default_values = {} if defaults is None else flatten_settings(defaults)
    stored_values = {
        name: value for name, value in default_values.items() if name in current_values
    }
    stored_values.update(flatten_settings(stored))
    for name, stored_value in stored_values.items():
        if current_values.get(name) != stored_value:
            yield name, stored_value, current_values.get(name)


def get_changed_settings(settings: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Return the values of `settings` that differ from `defaults`, by dotted name.

    The result is stable when a later release adds a setting that has its default value.
    """
    default_values = flatten_settings(defaults)
    return {
        name: value
        for name, value in flatten_settings(settings).items()
        if name not in default_values or value != default_values[name]
    }


def flatten_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the leaves by dotted name, after a JSON round trip that converts tuples to lists."""
    return dict(_iterate_leaves(msgspec.json.decode(msgspec.json.encode(settings))))


def _iterate_leaves(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _iterate_leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
