"""tyro annotations that validate a flag's values and describe it in the help."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.constructors import PrimitiveConstructorSpec


def describe_flag(metavar: str | None = None, default: str = "", help: str | None = None) -> Any:
    """Return the annotation of a flag whose default the help omits, or gives in words.

    Args:
        metavar: the placeholder for the flag's value.
        default: a description of what applies without the flag.
        help: the help text, if it is not the field's docstring.
    """
    hint = f"(default: {default})" if default else ""
    return tyro.conf.arg(metavar=metavar, help=help, help_behavior_hint=hint)


def create_value_spec(
    parse_value: Callable[[str], Any], metavar: str, choices: tuple[str, ...] | None = None
) -> PrimitiveConstructorSpec[Any]:
    """Return the annotation of a flag with one value. `parse_value` may raise `ValueError`."""
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda texts: parse_value(texts[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda value: [str(value)],
        choices=choices,
    )


def create_choice_spec(choices: Iterable[str]) -> PrimitiveConstructorSpec[Any]:
    """Return the annotation of a flag whose value is one of `choices`."""
    names = tuple(choices)
    return create_value_spec(str, f"{{{','.join(names)}}}", names)


def create_list_spec(
    parse_value: Callable[[str], Any], metavar: str
) -> PrimitiveConstructorSpec[Any]:
    """Return the annotation of a flag with one or more values. tyro's lists also accept none."""

    def parse_values(texts: list[str]) -> list[Any]:
        if not texts:
            raise ValueError(f"expected at least one {metavar}")
        return [parse_value(text) for text in texts]

    return PrimitiveConstructorSpec(
        nargs="*",
        metavar=f"{metavar} [{metavar} ...]",
        instance_from_str=parse_values,
        is_instance=lambda _: True,
        str_from_instance=lambda values: [str(value) for value in values or ()],
    )


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"must be an integer of at least 1, got {text}")
    return int(text)


def _parse_local_path(text: str) -> Path:
    if "://" in text:  # `Path` would turn gs://bucket into a local directory named gs:
        raise ValueError(f"must be a local path, got {text}")
    return Path(text)


POSITIVE_INT = create_value_spec(_parse_positive_int, "N")
LOCAL_PATH = create_value_spec(_parse_local_path, "PATH")

Switch = Annotated[bool, tyro.conf.FlagCreatePairsOff, describe_flag()]
"""A flag that is off by default, and has no `--no-` form."""
