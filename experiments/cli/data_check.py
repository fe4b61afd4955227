"""`crnet data check`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from crnet_jax.errors import check_input, escape_line
from crnet_jax.structures.known_skeletons import COCO
from experiments.api.recipe import Recipe
from experiments.cli.arguments import DataArgument, ImagesFlag, SigmasFlag, parse_and_resolve_recipe
from experiments.cli.flag_types import describe_flag
from experiments.cli.parsing import RecipeCommandArguments
from experiments.reporting.reports import Report

if TYPE_CHECKING:
    from input_pipeline.dataset import Dataset
    from input_pipeline.evaluators.base import Evaluator


@dataclass(frozen=True, kw_only=True)
class Arguments(RecipeCommandArguments):
    """Validate and summarize a dataset. The exit status is 1 if it has problems.

    Other flags override the fields of --recipe; --help-verbose describes them.
    """

    data: DataArgument
    images: ImagesFlag = None
    split: Annotated[str | None, describe_flag("NAME", default="train and val")] = None
    """A split of a dataset directory."""
    recipe: Annotated[str | None, describe_flag("RECIPE")] = None
    """Also compute the ceiling AP of this recipe (a name, a .py file or a module): the score of
    decoding its ground-truth targets."""
    sigmas: SigmasFlag = None


def run(args: Arguments) -> Report:
    """Return the dataset's statistics and problems, in a report that fails if there are any."""
    from input_pipeline import dataset_report
    from input_pipeline.evaluators.registry import create_evaluator
    from input_pipeline.formats.registry import DatasetSource

    check_input(
        args.recipe or not args.recipe_flags, f"unknown arguments: {' '.join(args.recipe_flags)}"
    )
    recipe = parse_and_resolve_recipe(args.recipe, args.recipe_flags) if args.recipe else None
    source = DatasetSource(args.data, args.images)
    splits = [args.split] if args.split else source.default_splits
    datasets = [source.open_unchecked(split).with_sigmas(args.sigmas) for split in splits]

    issues = dataset_report.collect_issues(datasets, needs_labels=not args.split)
    fatal_count = sum(issue.is_fatal for issue in issues)
    skeleton = datasets[0].skeleton
    sizes = dataset_report.compute_size_percentiles(datasets)
    fields: dict[str, Any] = {
        "images": sum(len(dataset.images) for dataset in datasets),
        "instances": sum(dataset.instance_count for dataset in datasets),
        "keypoints": len(skeleton) if skeleton else 0,
        "sizes": sizes,
        "problems": [issue.message for issue in issues],
    }
    if notes := [note for dataset in datasets for note in dataset.notes]:
        fields["notes"] = notes

    lines = [line for dataset in datasets for line in dataset_report.describe_split(dataset)]
    if sizes:
        percentiles = ", ".join(f"{name} {value:.0f}" for name, value in sizes.items())
        lines.append(f"the longer side of an instance, in pixels: {percentiles}")
    if skeleton:
        lines += dataset_report.describe_skeleton(skeleton, datasets)
    lines += [f"{'error' if issue.is_fatal else 'note'}: {issue.message}" for issue in issues]
    if issues:
        lines.append(f"{len(issues)} problems, of which {fatal_count} stop a run")
    else:
        lines.append("0 problems")

    if recipe and not fatal_count:
        from experiments.api.box_sources import GROUND_TRUTH

        recipe = recipe.with_instance_caps(max(dataset.max_instance_count for dataset in datasets))
        dataset = datasets[-1]
        evaluator = create_evaluator(dataset)
        fields["ceiling_ap"] = score = _compute_ceiling_score(recipe, dataset, evaluator)
        boxes = f", with {GROUND_TRUTH}" if recipe.create_model_config(COCO).requires_boxes else ""
        score_text = evaluator.explain_missing_scores() if score is None else f"{score:.3f}"
        lines.append(f"ceiling of {args.recipe} on {dataset.source}{boxes}: {score_text}")
    return Report(fields, "\n".join(map(escape_line, lines)), failed=bool(issues))


def _compute_ceiling_score(recipe: Recipe, dataset: Dataset, evaluator: Evaluator) -> float | None:
    """Return the primary metric of a network whose outputs equal its targets."""
    from crnet_jax import runtime
    from crnet_jax.evaluation import get_primary_metric
    from crnet_jax.methods.base import create_method
    from experiments.api.training_task import create_dataset_config
    from input_pipeline.oracle import decode_oracle_poses

    runtime.enable_compilation_cache()
    config = create_dataset_config(recipe, dataset)
    poses = decode_oracle_poses(evaluator.samples, create_method(config), recipe.targets)
    results = evaluator.create_results(poses, config.category_id)
    return get_primary_metric(evaluator.compute_scores(results))
