"""`crnet eval`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

import tyro

from crnet_jax.evaluation import DEFAULT_SCORE_CUTOFF
from experiments.cli.arguments import (
    DataFlag,
    DistributedFlags,
    ImagesFlag,
    InferenceFlags,
    ModelArgument,
    ScoreCutoffFlag,
    SigmasFlag,
)
from experiments.cli.flag_types import LOCAL_PATH, describe_flag
from experiments.cli.parsing import CommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(CommandArguments):
    """Predict on a dataset and score the predictions.

    For unlabelled data, only write the results file.
    """

    implicit_values: ClassVar[Mapping[str, str]] = {"--report": "report.html"}

    model: ModelArgument
    data: DataFlag
    images: ImagesFlag = None
    split: Annotated[str, tyro.conf.arg(metavar="NAME")] = "val"
    """A split of a dataset directory, or held-out."""
    sigmas: SigmasFlag = None
    score_cutoff: ScoreCutoffFlag = DEFAULT_SCORE_CUTOFF
    boxes: Annotated[str | None, describe_flag("FILE", default="the ground truth")] = None
    """Top-down: a COCO detections file, or whole-image."""
    out: Annotated[Path | None, LOCAL_PATH, describe_flag("FILE")] = None
    """The results file to write."""
    report: Annotated[Path | None, LOCAL_PATH, describe_flag("[FILE]", default="report.html")] = (
        None
    )
    """Write an HTML page of the scores, the errors and the worst images."""
    inference: tyro.conf.OmitArgPrefixes[InferenceFlags]
    distributed: tyro.conf.OmitArgPrefixes[DistributedFlags]


def run(args: Arguments) -> Report | None:
    """Evaluate the model. Return the report, or None on a non-primary process."""
    from experiments.api.evaluation import EvaluationOptions, run_evaluation

    options = EvaluationOptions(
        split=args.split,
        images=args.images,
        sigmas=args.sigmas,
        boxes=args.boxes,
        detect=args.inference.requests_detector,
        out=args.out,
        report=args.report,
        score_cutoff=args.score_cutoff,
        load_options=args.inference.to_keywords(),
    )
    with args.distributed.initialize_processes():
        return run_evaluation(args.model, args.data, options)
