"""`crnet demo`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import tyro

from crnet_jax.errors import check_input
from experiments.cli.arguments import parse_recipe
from experiments.cli.flag_types import LOCAL_PATH
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report

# The best model is selected on val, and scored on test. A split's index is its seed.
IMAGE_COUNTS = {"train": 2000, "val": 50, "test": 200}
DRAWING_COUNT = 12


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Train a narrow CRNet on synthetic stick figures, evaluate it and draw predictions.

    Other flags override the fields of the recipe demo; --help-verbose describes them.
    """

    default_recipe: ClassVar[str] = "demo"

    workdir: Annotated[Path, LOCAL_PATH, tyro.conf.arg(metavar="DIR")] = Path("runs/demo")
    """The directory for the data, the model and the drawings."""


def run(args: Arguments) -> Report:
    """Run the demo, or resume it, and return the scores on the test split."""
    recipe = parse_recipe(args.default_recipe, args.recipe_flags)
    data_directory = args.workdir / "figures"
    drawing_directory = args.workdir / "pictures"
    check_input(
        data_directory.exists() or not (args.workdir / "run.json").exists(),
        f"{args.workdir} holds another run; choose another --workdir",
    )

    from experiments.api import train
    from experiments.api.evaluation import EvaluationOptions, run_evaluation
    from experiments.api.prediction import InputFiles, predict_files
    from experiments.reporting.pose_files import PoseFileWriter
    from input_pipeline.formats.registry import open_dataset

    _generate_data(data_directory)
    estimator = train(recipe, data_directory, args.workdir)
    report = run_evaluation(estimator, data_directory, EvaluationOptions(split="test"))
    assert report is not None  # the demo has one process

    images = open_dataset(data_directory, "test").images[:DRAWING_COUNT]
    with PoseFileWriter(drawing_directory) as writer:
        predict_files(estimator, InputFiles([Path(str(image.file)) for image in images]), writer)
    return Report(
        report.fields | {"pictures": str(drawing_directory)},
        f"{report.text}\n\nthe drawings are in {drawing_directory}",
    )


def _generate_data(directory: Path) -> None:
    from crnet_jax.log import logger
    from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split

    for seed, (split, image_count) in enumerate(IMAGE_COUNTS.items()):
        if not get_annotation_path(directory, split).exists():
            logger.info(f"generating {image_count} synthetic {split} images")
            write_split(directory, split, image_count, seed)
