"""Finds a recipe by name, file or module."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

from crnet_jax.errors import InputError, check_input
from crnet_jax.plugins import is_file_reference, is_importable, load_plugin
from experiments.api.recipe import Recipe

RECIPES = (
    "coco_w32",
    "coco_w32_fast",
    "coco_w32_cid",
    "coco_w48",
    "coco_hrnet_w32",
    "coco_hrnet_w32_cid",
    "coco_higherhrnet_w32",
    "coco_higherhrnet_w48",
    "mpii_w32",
    "coco_clgs",
    "coco_clgs_no_gc",
    "coco_simple_baseline_r18",
    "coco_simple_baseline_r50",
    "coco_simple_baseline_r101",
    "coco_topdown_hrnet_w32",
    "coco_vitpose_b",
    "coco_dinov2_s",
    "coco_quick",
    "auto",
    "finetune",
    "finetune_cid",
    "finetune_topdown",
    "demo",
    "demo_clgs",
    "small_crnet",
    "small_clgs",
    "photo_crnet",
    "overfit",
)
"""The built-in recipes, which are modules of the `experiments` package."""

type RecipeSource = Recipe | str | os.PathLike[str]


def load_recipe(
    source: RecipeSource, overrides: Mapping[str, Any] | None = None, **fields: Any
) -> Recipe:
    """Return a recipe, with any overrides.

    Like a flag, an override takes precedence over values that training derives from the data or
    from `init`.

    Args:
        source: a built-in name, a recipe, or a Python file or module that defines `RECIPE`.
        overrides: values by dotted name, as in `{"network.width": 48}`.
        **fields: values of top-level fields, as in `steps=1000`.

    Raises:
        InputError: if there is no such recipe, or for an invalid name or value.
    """
    recipe = source if isinstance(source, Recipe) else _import_recipe(os.fspath(source))
    return recipe.with_overrides({**(overrides or {}), **fields})


def is_recipe_source(name: str) -> bool:
    """Return whether `name` is a built-in recipe, a Python file's path or an importable module."""
    return name in RECIPES or is_file_reference(name) or is_importable(name)


def _import_recipe(name: str) -> Recipe:
    if name in RECIPES:
        return importlib.import_module(f"experiments.{name}").RECIPE
    check_input(
        is_recipe_source(name),
        f"{name} is not a recipe; choose from {', '.join(RECIPES)}, or give a .py file or an "
        "importable module that defines RECIPE",
    )
    recipe = getattr(load_plugin(name), "RECIPE", None)
    if not isinstance(recipe, Recipe):
        raise InputError(
            f"{name}: must define RECIPE as a Recipe, such as a BottomUpRecipe, got {recipe!r}"
        )
    return recipe
