"""`crnet data show`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from crnet_jax.errors import check_input
from experiments.cli.arguments import (
    RECIPE_HELP,
    DataArgument,
    ImagesFlag,
    parse_and_resolve_recipe,
)
from experiments.cli.flag_types import LOCAL_PATH, POSITIVE_INT
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Draw augmented training samples: the labels, then each heatmap target.

    Regions that the loss ignores are red.
    Other flags override the fields of --recipe; --help-verbose describes them.
    """

    data: DataArgument
    images: ImagesFlag = None
    split: Annotated[str, tyro.conf.arg(metavar="NAME")] = "train"
    """A split of a dataset directory, or held-out."""
    recipe: Annotated[str, tyro.conf.arg(metavar="RECIPE", help=RECIPE_HELP)] = "coco_w32"
    out: Annotated[Path, LOCAL_PATH, tyro.conf.arg(metavar="DIR")] = Path("out/samples")
    """The output directory."""
    count: Annotated[int, POSITIVE_INT] = 8
    """The number of samples."""


def run(args: Arguments) -> Report:
    """Write one image for each sample, and return their paths."""
    from crnet_jax import runtime
    from crnet_jax.io.images import write_image
    from experiments.api.overrides import apply_derived_settings
    from experiments.api.training_task import create_recipe_transform
    from input_pipeline.formats.registry import open_dataset
    from input_pipeline.preview import draw_sample
    from input_pipeline.splits import Splits

    recipe = parse_and_resolve_recipe(args.recipe, args.recipe_flags)
    dataset = open_dataset(args.data, args.split, args.images)
    recipe = apply_derived_settings(recipe, Splits(dataset, None))
    recipe = recipe.with_instance_caps(dataset.max_instance_count)
    runtime.enable_compilation_cache()
    transform = create_recipe_transform(recipe, dataset.select_annotated())
    samples = transform.create_stream(recipe.seed)
    paths = [args.out / f"{index:03d}.targets.jpg" for index in range(args.count)]
    for index, path in enumerate(paths):
        sample, read_errors = samples[index]
        check_input(not read_errors, read_errors)
        write_image(path, draw_sample(sample, transform.method))
    return Report({"files": list(map(str, paths))}, f"wrote {len(paths)} samples to {args.out}")
