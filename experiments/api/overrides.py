"""Combines a recipe's overrides with its defaults, and reports those that have no effect."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from crnet_jax.errors import check_input
from crnet_jax.log import logger
from crnet_jax.settings import find_differences, flatten_settings
from experiments.api.recipe import Recipe

if TYPE_CHECKING:
    from input_pipeline.splits import Splits


def resolve_overrides(recipe: Recipe) -> Recipe:
    """Return `recipe` with an overridden length replacing its own, and log unused overrides.

    Raises:
        InputError: if learning rate drops are overridden with a linear decay.
    """
    names = recipe.overridden_names
    if "epochs" in names and "steps" not in names:
        recipe = replace(recipe, steps=None)
    if names & {"epochs", "steps"} and "max_minutes" not in names:
        recipe = replace(recipe, max_minutes=None)
    for name in sorted(names & {"optimizer.drops", "optimizer.drop_factor"}):
        check_input(
            recipe.optimizer.decay == "drops",
            f"{_format_flag(name)} has no effect with optimizer.decay={recipe.optimizer.decay}; "
            "remove it, or pass --optimizer.decay drops",
        )
    for name, reason in recipe.find_unused_settings().items():
        if name in names:
            logger.warning(f"{_format_flag(name)} has no effect, because {reason}")
    return recipe


def report_replaced_overrides(base: Recipe, rows: Sequence[Recipe]) -> None:
    """Log each override of `base` that an ablation study replaces in one of its `rows`."""
    replaced_names = {"seed", "decoder.subpixel"}
    for row in rows:
        replaced_names |= {
            name for name, *_ in find_differences(base.to_settings(), row.to_settings())
        }
    for name in sorted(replaced_names & base.overridden_names):
        logger.warning(
            f"{_format_flag(name)} does not apply to every row, because the study sets it"
        )


def format_setting(name: str, value: Any) -> str:
    """Return the command-line arguments that give the setting `name` a number or a bool."""
    if not isinstance(value, bool):
        return f"{_format_flag(name)} {value:g}"
    group, separator, field_name = name.rpartition(".")
    return _format_flag(name if value else f"{group}{separator}no_{field_name}")


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def apply_derived_settings(
    recipe: Recipe, splits: Splits, stored_settings: dict[str, Any] | None = None
) -> Recipe:
    """Return `recipe` with the defaults that it derives, or those that a resumed run stored."""
    derived = recipe.derive_settings(splits)
    if stored_settings:
        stored_values = flatten_settings(stored_settings)
        return recipe.with_defaults(
            {name: stored_values[name] for name in derived if name in stored_values}
        )
    for name, (value, reason) in derived.items():
        if name not in recipe.overridden_names:
            logger.info(f"{format_setting(name, value)}: {reason}")
    return recipe.with_defaults({name: setting.value for name, setting in derived.items()})
