"""`crnet info`."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import tyro

from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from crnet_jax.io.files import parse_path
from crnet_jax.plugins import is_file_reference
from crnet_jax.structures.known_skeletons import COCO
from experiments.api.recipe_loading import RECIPES, is_recipe_source
from experiments.cli.arguments import MODEL_HELP, RECIPE_HELP, parse_and_resolve_recipe
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Print the size and cost of a recipe or a model, without compiling it.

    Flags after a RECIPE override its fields; `crnet info RECIPE --help` lists them.
    """

    recipe_field: ClassVar[str] = "name"

    name: Annotated[
        str,
        tyro.conf.Positional,
        tyro.conf.arg(metavar="RECIPE|MODEL", help=f"RECIPE: {RECIPE_HELP}\n\nMODEL: {MODEL_HELP}"),
    ]


def run(args: Arguments) -> Report:
    """Return the parameter count and the multiply-adds of one forward pass."""
    config = _load_config(args)

    from crnet_jax.models.cost import compute_network_cost
    from crnet_jax.models.network import build_network

    height, width = config.preprocessing.input_shape
    keypoint_count = len(config.skeleton)
    cost = compute_network_cost(build_network(config), (height, width))
    gmacs = cost.multiply_adds / 1e9
    return Report(
        {"params": cost.params, "gmacs": gmacs, "input_size": height, "keypoints": keypoint_count},
        f"{args.name}: {cost.params / 1e6:.2f}M parameters, {keypoint_count} keypoints, "
        f"{gmacs:.2f} G multiply-adds at {height}x{width}",
    )


def _load_config(args: Arguments) -> ModelConfig:
    """Resolve `args.name` as a built-in recipe, else a model, else a recipe file or module."""
    from crnet_jax.io.model_io import find_model, read_config
    from crnet_jax.weights.download import find_pretrained_model
    from crnet_jax.weights.hub_checkpoint import find_hub_checkpoint
    from crnet_jax.weights.vitpose import read_vitpose_config

    path = parse_path(args.name)
    pretrained = find_pretrained_model(path)
    is_recipe_file = is_file_reference(args.name)
    hub_checkpoint = None if is_recipe_file else find_hub_checkpoint(path)
    is_model = bool(pretrained or hub_checkpoint) or (path.exists() and not is_recipe_file)
    if args.name in RECIPES or (not is_model and is_recipe_source(args.name)):
        return parse_and_resolve_recipe(args.name, args.recipe_flags).create_model_config(COCO)
    check_input(is_model, f"{args.name} is neither a model nor a recipe ({', '.join(RECIPES)})")
    check_input(
        not args.recipe_flags,
        f"only a recipe takes {' '.join(args.recipe_flags)}, and {args.name} is a model",
    )
    if hub_checkpoint:
        return read_vitpose_config(hub_checkpoint)
    return pretrained.config if pretrained else read_config(find_model(path))
