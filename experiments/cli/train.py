"""`crnet train`."""

import contextlib
from dataclasses import dataclass
from typing import Annotated

import tyro

from crnet_jax.errors import check_input
from crnet_jax.io.files import AnyPath, parse_path
from experiments.cli.arguments import (
    MAX_INSTANCES_HELP,
    RECIPE_HELP,
    DistributedFlags,
    TrainingDataFlags,
    parse_recipe,
)
from experiments.cli.flag_types import POSITIVE_INT, Switch, describe_flag
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Train a recipe on --data. Run the same command again to resume.

    `crnet train RECIPE --help` lists the flags that override a recipe's fields.
    """

    recipe: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="RECIPE", help=RECIPE_HELP)]
    workdir: Annotated[str | None, describe_flag("DIR")] = None
    """The run's directory, on disk or on gs://."""
    max_instances: Annotated[int | None, POSITIVE_INT, describe_flag(help=MAX_INSTANCES_HELP)] = (
        None
    )
    allow_unreadable: Switch = False
    """Start even if images are missing or corrupt."""
    stop_at: Annotated[int | None, POSITIVE_INT, describe_flag("STEP")] = None
    """Save a checkpoint and stop at this step."""
    workers: Annotated[int | None, describe_flag("N", default="0 on a CPU, else by cores")] = None
    """The number of loader processes; 0 uses threads."""
    profile: Switch = False
    """Write a JAX trace of five steps into the logs."""
    dry_run: Switch = False
    """Print the batch layout and a memory estimate, and stop."""
    devices: Annotated[int | None, POSITIVE_INT, describe_flag()] = None
    """With --dry-run: estimate for N accelerators."""
    hosts: Annotated[int | None, POSITIVE_INT, describe_flag(default="1")] = None
    """With --devices: the number of hosts."""
    dataset: tyro.conf.OmitArgPrefixes[TrainingDataFlags]
    distributed: tyro.conf.OmitArgPrefixes[DistributedFlags]

    def __post_init__(self) -> None:
        check_input(self.dataset.data, "--data is required")


def run(args: Arguments) -> Report | None:
    """Train, or estimate the memory. Return the report, or None on a non-primary process."""
    recipe = parse_recipe(args.recipe, args.recipe_flags, args.workdir)
    if args.max_instances:
        recipe = recipe.with_overrides({"decoder.max_people": args.max_instances})
    check_input(args.workdir or args.dry_run, "--workdir is required, except with --dry-run")
    check_input(
        args.dry_run or not (args.devices or args.hosts), "--devices and --hosts need --dry-run"
    )
    check_input(args.devices or not args.hosts, "--hosts needs --devices")

    from crnet_jax import distributed
    from experiments.api.dry_run import estimate_memory
    from experiments.api.training import prepare_run, train

    data_options = args.dataset.to_keywords()
    with contextlib.nullcontext() if args.devices else args.distributed.initialize_processes():
        workdir = parse_path(args.workdir) if args.workdir else None
        if args.dry_run or workdir is None:
            recipe, splits = prepare_run(recipe, workdir=workdir, **data_options)
            report = estimate_memory(recipe, splits, workdir, args.hosts, args.devices)
            return report if distributed.is_primary_process() else None
        train(
            recipe,
            workdir=workdir,
            workers=args.workers,
            stop_at=args.stop_at,
            allow_unreadable=args.allow_unreadable,
            profile=args.profile,
            **data_options,
        )
        return _create_report(workdir) if distributed.is_primary_process() else None


def _create_report(workdir: AnyPath) -> Report:
    from crnet_jax.io.model_io import LAST_DIRECTORY, find_model, read_config, read_provenance
    from experiments.api.box_sources import GROUND_TRUTH
    from experiments.api.unreadable_images import UnreadableImages

    model_directory = find_model(workdir)
    provenance = read_provenance(model_directory)
    unreadable = UnreadableImages(workdir)
    fields = {
        "step": read_provenance(workdir / LAST_DIRECTORY).step,
        "model": str(model_directory),
        "validation_ap": provenance.validation_ap,
        "unreadable_images": list(unreadable.messages),
    }
    text = f"the model is {model_directory}: step {provenance.step}"
    if provenance.validation_ap is not None:
        text += f", validation score {provenance.validation_ap:.3f}"
        if read_config(model_directory).requires_boxes:
            text += f" with {GROUND_TRUTH}"
    if provenance.validation_pixel_error is not None:
        fields["validation_pixel_error"] = provenance.validation_pixel_error
        text += f", validation error {provenance.validation_pixel_error:.2f} px"
    if unreadable.messages:
        text += f"\n{len(unreadable.messages)} images could not be read; see {unreadable.path}"
    return Report(fields, text)
