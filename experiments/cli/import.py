"""`crnet import`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import tyro

from crnet_jax.config import ModelConfig
from crnet_jax.errors import check_input
from experiments.cli.arguments import parse_and_resolve_recipe
from experiments.cli.flag_types import LOCAL_PATH, POSITIVE_INT, describe_flag
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Convert a PyTorch checkpoint of a network's authors, MMPose or timm into a model.

    The --network.* and --udp flags of `crnet train RECIPE --help` override the recipe's.
    """

    recipe: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RECIPE")]
    """The recipe of the checkpoint's network: a name such as coco_higherhrnet_w32, a .py file or a
    module."""
    checkpoint: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="CHECKPOINT")]
    """A .pth or .safetensors file."""
    out: Annotated[Path, LOCAL_PATH, tyro.conf.arg(metavar="DIR")]
    """The model directory to create."""
    data: Annotated[str | None, describe_flag("DATA", default="COCO's keypoints")] = None
    """Annotations with the checkpoint's keypoints."""
    input_size: Annotated[
        int | None, POSITIVE_INT, describe_flag(default="an MMPose file's, else the recipe's")
    ] = None
    """The input size that the checkpoint was trained at."""
    input_width: Annotated[int | None, POSITIVE_INT, describe_flag()] = None
    """Top-down: as --input-size, for the crop's width."""
    channel_order: Annotated[
        Literal["rgb", "bgr"] | None,
        describe_flag(default="bgr for the key layout of Simple Baseline's authors, else rgb"),
    ] = None
    """The channel order that the checkpoint was trained on."""


def run(args: Arguments) -> Report:
    """Convert the checkpoint, and write the model directory `args.out`."""
    recipe = parse_and_resolve_recipe(args.recipe, args.recipe_flags)
    config = recipe.create_reference_config()
    check_input(
        recipe == recipe.without_added_parts(),
        f"{args.recipe} has parts that no PyTorch checkpoint has, such as CRNet's, CLGS's or a "
        "spatial softmax. To start it "
        f"from this file, use `crnet train {args.recipe} --init {args.checkpoint}`",
    )
    check_input(
        all(name == "udp" or name.startswith("network.") for name in recipe.overridden_names),
        "of the recipe's fields, import takes only --network.* and --udp, since the weights "
        f"determine the others; got {' '.join(args.recipe_flags)}",
    )

    from crnet_jax.io.model_io import can_save_model, save_model
    from crnet_jax.io.outputs import claim_output
    from crnet_jax.weights.convert import convert_checkpoint, infer_import_config
    from crnet_jax.weights.torch_checkpoint import read_torch_checkpoint

    with claim_output(args.out, "a directory without a model or a run", can_save_model):
        if args.data is not None:
            config = _apply_dataset_keypoints(config, args.data)
        checkpoint = read_torch_checkpoint(args.checkpoint)
        config = _apply_input_flags(infer_import_config(checkpoint, config), args)
        save_model(args.out, *convert_checkpoint(checkpoint, config))
    return _create_report(config, args.out)


def _apply_dataset_keypoints(config: ModelConfig, data: str) -> ModelConfig:
    from input_pipeline.formats.registry import open_dataset

    dataset = open_dataset(data, "train")
    return replace(
        config,
        skeleton=dataset.get_labelled_skeleton(),
        category_id=dataset.category_ids[0],
        category_ids=dataset.category_ids,
    )


def _apply_input_flags(config: ModelConfig, args: Arguments) -> ModelConfig:
    if args.input_size is not None:
        config = config.with_input_size(args.input_size)
    check_input(
        config.requires_boxes or not args.input_width,
        f"only a top-down model has an input width, got --input-width {args.input_width} for a "
        f"{config.system} model",
    )
    changes = {
        name: value for name in ("input_width", "channel_order") if (value := getattr(args, name))
    }
    return replace(config, preprocessing=replace(config.preprocessing, **changes))


def _create_report(config: ModelConfig, model_directory: Path) -> Report:
    height, width = config.preprocessing.input_shape
    keypoint_count = len(config.skeleton)
    if config.trunk_only:
        description = (
            "an image classifier's backbone, which predicts no poses; pass it to "
            "`crnet train --init`"
        )
    else:
        channel_order = config.preprocessing.channel_order.upper()
        description = f"{keypoint_count} keypoints at input {height}x{width}, {channel_order}"
    fields = {
        "model": str(model_directory),
        "input_size": height,
        "keypoints": keypoint_count,
        "trunk_only": config.trunk_only,
    }
    return Report(fields, f"wrote {model_directory}: {description}")
