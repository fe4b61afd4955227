"""`crnet ablate`."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar

import tyro

from crnet_jax.errors import InputError, check_input
from crnet_jax.evaluation.messages import describe_sigmas
from crnet_jax.io.files import AnyPath, parse_path, write_atomically
from crnet_jax.structures.known_skeletons import COCO
from experiments.ablation.results import RowResult, format_table, render_plot
from experiments.ablation.studies import SCALES, STUDIES
from experiments.cli.arguments import DistributedFlags, TrainingDataFlags, parse_and_resolve_recipe
from experiments.cli.flag_types import create_choice_spec, create_list_spec, describe_flag
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report

if TYPE_CHECKING:
    from input_pipeline.dataset import Dataset

# A split's index is its seed.
SYNTHETIC_IMAGE_COUNTS = {"train": 8000, "val": 500}

_STUDY_HELP = "; ".join(f"{name}: {study.title}" for name, study in STUDIES.items()) + "."


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Run an ablation study, and write its table and plot. Run it again to resume.

    At small scale, --data defaults to synthetic crowds.
    Other flags override the fields of the base recipe; --help-verbose describes them.
    """

    default_recipe: ClassVar[str] = "small_crnet"

    study: Annotated[
        str,
        tyro.conf.Positional,
        create_choice_spec(STUDIES),
        tyro.conf.arg(metavar="STUDY", help=_STUDY_HELP),
    ]
    scale: Annotated[str, create_choice_spec(SCALES)] = "small"
    """The scale of the base recipe."""
    workdir: Annotated[str, tyro.conf.arg(metavar="DIR")] = "runs/ablations"
    """Studies with the same directory share their runs."""
    seeds: Annotated[
        list[int] | None,
        create_list_spec(int, "SEED"),
        describe_flag(default="0 1 2 at small scale, else 0"),
    ] = None
    """Each row is trained once with each seed."""
    boxes: Annotated[str | None, describe_flag("FILE", default="the ground truth")] = None
    """A COCO detections file, for a top-down study such as clgs."""
    dataset: tyro.conf.OmitArgPrefixes[TrainingDataFlags]
    distributed: tyro.conf.OmitArgPrefixes[DistributedFlags]


def run(args: Arguments) -> Report | None:
    """Run the study. Return its table, or None on a non-primary process."""
    study = STUDIES[args.study]
    seeds = args.seeds or ([0, 1, 2] if args.scale == "small" else [0])
    check_input(
        args.scale in study.base_recipes,
        f"{args.study} has the scales {' and '.join(study.base_recipes)}, got --scale {args.scale}",
    )
    base_recipe = parse_and_resolve_recipe(study.base_recipes[args.scale], args.recipe_flags)
    check_input(args.dataset.data or args.scale == "small", f"--scale {args.scale} needs --data")
    config = base_recipe.create_model_config(COCO)
    check_input(
        config.requires_boxes or not args.boxes,
        f"{args.study} trains {config.system} models, which take no --boxes",
    )
    check_input(len(set(seeds)) == len(seeds), f"--seeds must be distinct, got {seeds}")

    from crnet_jax import distributed
    from experiments.ablation.runs import StudyRunner
    from experiments.api.overrides import report_replaced_overrides
    from input_pipeline.evaluators.registry import create_evaluator
    from input_pipeline.splits import open_splits

    with args.distributed.initialize_processes():
        workdir = parse_path(args.workdir)
        options = args.dataset.to_keywords()
        splits = open_splits(
            options["data"] or [_generate_crowds(workdir)],
            options["val_data"],
            options["images"],
            options["val_images"],
            options["sigmas"],
        )
        if splits.validation is None:
            raise InputError(
                f"{splits.train.source}: a study needs validation data, but there are no images "
                "to score; pass --val-data"
            )
        if reason := create_evaluator(splits.validation).explain_missing_scores():
            raise InputError(f"{splits.validation.source}: {reason}")
        base_recipe = base_recipe.with_instance_caps(splits.max_instance_count)
        rows = study.create_rows(base_recipe)
        report_replaced_overrides(base_recipe, [row.recipe for row in rows])
        runner = StudyRunner(workdir / "runs", splits.train, splits.validation, args.boxes)
        results = runner.score_rows(rows, seeds)
        if not distributed.is_primary_process():
            return None
    return _write_results(args, workdir, splits.validation, seeds, results)


def _write_results(
    args: Arguments, workdir: AnyPath, dataset: Dataset, seeds: list[int], results: list[RowResult]
) -> Report:
    """Write STUDY.md and STUDY.svg into `workdir`, and return the table as a report."""
    from input_pipeline.evaluators.registry import create_evaluator

    study = STUDIES[args.study]
    recipe_text = " ".join([study.base_recipes[args.scale], *args.recipe_flags])
    heading = f"{study.title}: AP of {recipe_text} on {len(dataset.images)} images"
    text = f"{heading}\n\n{format_table(results)}"
    sigmas = dataset.get_labelled_skeleton().sigmas
    if create_evaluator(dataset).uses_sigmas:
        text += f"\n\n{describe_sigmas(sigmas)}"
    write_atomically(workdir / f"{args.study}.md", f"{text}\n".encode())
    write_atomically(workdir / f"{args.study}.svg", render_plot(results).encode())
    fields = {
        "study": args.study,
        "seeds": seeds,
        "sigmas": sigmas,
        "rows": [result._asdict() for result in results],
    }
    return Report(fields, f"{text}\n\nsee {workdir / args.study}.md and .svg")


def _generate_crowds(workdir: AnyPath) -> Path:
    """Write the missing splits of the synthetic dataset, and return its directory."""
    from crnet_jax import distributed
    from crnet_jax.log import logger
    from input_pipeline.synthetic.crowds import generate_crowd_sample
    from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split

    process_count = distributed.get_process_count()
    if not isinstance(workdir, Path) or process_count > 1:
        raise InputError(
            "synthetic crowds need one process and a local --workdir, got "
            f"{process_count} and {workdir}; otherwise pass --data"
        )
    directory = workdir / "crowds"
    for seed, (split, image_count) in enumerate(SYNTHETIC_IMAGE_COUNTS.items()):
        if not get_annotation_path(directory, split).exists():
            logger.info(f"generating {image_count} synthetic {split} images")
            generate_sample = partial(generate_crowd_sample, noisy_labels=split == "train")
            write_split(directory, split, image_count, seed, generate_sample)
    return directory
