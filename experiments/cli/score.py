"""`crnet score`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from crnet_jax.checks import check_range
from crnet_jax.evaluation import DEFAULT_SCORE_CUTOFF
from experiments.cli.arguments import DataFlag, ScoreCutoffFlag, SigmasFlag
from experiments.cli.parsing import CommandArguments
from experiments.reporting.reports import Report, create_score_report


@dataclass(frozen=True, kw_only=True)
class Arguments(CommandArguments):
    """Score any tool's predictions."""

    annotations: DataFlag
    predictions: Annotated[Path, tyro.conf.arg(metavar="FILE")]
    """A COCO results list, or an MPII .mat file."""
    split: Annotated[str, tyro.conf.arg(metavar="NAME")] = "val"
    """A split of a dataset directory."""
    sigmas: SigmasFlag = None
    score_cutoff: ScoreCutoffFlag = DEFAULT_SCORE_CUTOFF

    def __post_init__(self) -> None:
        check_range("score_cutoff", self.score_cutoff, 0, 1)


def run(args: Arguments) -> Report:
    """Return the scores of the file `args.predictions` on `args.annotations`.

    Raises:
        InputError: if either is malformed, or the predictions do not match the annotations.
    """
    from crnet_jax.log import logger
    from input_pipeline.evaluators.registry import create_evaluator
    from input_pipeline.formats.registry import open_dataset

    dataset = open_dataset(args.annotations, args.split).with_sigmas(args.sigmas)
    evaluator = create_evaluator(dataset)
    if args.sigmas and not evaluator.uses_sigmas:
        logger.warning(f"--sigmas has no effect: the {dataset.protocol} protocol does not use OKS")
    results = evaluator.read_results(args.predictions)
    evaluator = evaluator.adapt_to_results(results)
    evaluator.score_cutoff = args.score_cutoff
    image_count = len(dataset.images)
    subject = (
        f"{evaluator.count_predictions(results)} predictions against "
        f"{evaluator.dataset.instance_count} ground-truth instances in {image_count} images"
    )
    return create_score_report(evaluator, results, subject, images=image_count)
