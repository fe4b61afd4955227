"""The Python API for training and evaluation, which the `crnet` command also calls.

from experiments.api import evaluate, load_recipe, train

estimator = train(load_recipe("finetune", steps=1000), "my_export", "runs/mine")
scores = evaluate(estimator, "my_export")
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from experiments.api.method_recipes import BottomUpRecipe, InstanceHeatmapRecipe, TopDownRecipe
from experiments.api.recipe import Recipe
from experiments.api.recipe_loading import load_recipe

if TYPE_CHECKING:
    from crnet_jax.training.callbacks import Callback
    from experiments.api.evaluation import evaluate
    from experiments.api.training import train

__all__ = [
    "BottomUpRecipe",
    "Callback",
    "InstanceHeatmapRecipe",
    "Recipe",
    "TopDownRecipe",
    "evaluate",
    "load_recipe",
    "train",
]

# Imported on first use, so that loading a recipe does not import JAX.
_LAZY_MODULES = {
    "Callback": "crnet_jax.training.callbacks",
    "evaluate": "experiments.api.evaluation",
    "train": "experiments.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{_LAZY_MODULES[name]}:{name}")
