"""Benchmarks crnet-jax against PyTorch, a recipe's components, and commands.

All weights are random except the detector's and those of --model. Any other flag overrides a field
of each recipe, as in `crnet train`.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jax

from benchmarks import commands, components
from benchmarks.comparisons import PeerComparisons
from benchmarks.runner import BenchmarkCase, run_comparison
from benchmarks.timing import BenchmarkResult
from benchmarks.video import benchmark_video
from crnet_jax import InputError, runtime
from crnet_jax.errors import check_input
from crnet_jax.log import logger
from crnet_jax.threads import get_cpu_count
from experiments.api.recipe import Recipe
from experiments.cli.arguments import RECIPE_HELP, parse_recipe
from input_pipeline.formats.registry import open_dataset
from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split

_COMPARISONS = {
    "network": PeerComparisons.compare_forward_pass,
    "step": PeerComparisons.compare_train_step,
    "decoding": PeerComparisons.compare_decoding,
    "photos": PeerComparisons.compare_prediction,
    "detector": PeerComparisons.compare_detection,
}
_COMPONENT_BENCHMARKS = {
    "loader": components.benchmark_loader,
    "inference": components.benchmark_inference,
}
_DEFAULT_BENCHMARKS = "network", "step", "decoding", "photos", *_COMPONENT_BENCHMARKS, "startup"
_BENCHMARKS = *_DEFAULT_BENCHMARKS, "detector", "training", "commands", "annotations", "video"

_SYNTHETIC_IMAGE_COUNT = 64


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of every flag except the recipe's."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, allow_abbrev=False, add_help=False
    )
    parser.add_argument("-h", "--help", action="store_true", help="show these and the recipe flags")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=_BENCHMARKS,
        default=_DEFAULT_BENCHMARKS,
        help="what to run (default: all but detector, training, commands, annotations and video)",
    )
    parser.add_argument(
        "--seconds", type=float, default=5, help="the minimum measurement time of each row"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object on stdout")

    group = parser.add_argument_group(f"comparisons with PyTorch: {', '.join(_COMPARISONS)}")
    group.add_argument(
        "--side", type=_parse_positive_int, default=512, help="the network's input size"
    )
    group.add_argument(
        "--batch-sizes",
        type=_parse_positive_int,
        nargs="+",
        help="default: 2 on a CPU, 16 and 32 on a GPU",
    )
    group.add_argument(
        "--compile",
        action=argparse.BooleanOptionalAction,
        help="also time torch.compile (default: on a GPU)",
    )
    group.add_argument(
        "--people",
        type=_parse_positive_int,
        nargs="+",
        default=[1, 5, 20],
        help="the instance counts for decoding",
    )
    group.add_argument(
        "--deadline",
        type=float,
        help="cancel each case that has no first result this many seconds after the start",
    )

    group = parser.add_argument_group("other benchmarks")
    group.add_argument("--recipe", nargs="+", default=["coco_w32"], help=RECIPE_HELP)
    group.add_argument(
        "--data", help="the dataset for loader, inference and training (default: synthetic data)"
    )
    group.add_argument(
        "--counts",
        type=_parse_positive_int,
        nargs="+",
        default=[1, 2000],
        help="the image counts for commands",
    )
    group.add_argument(
        "--times",
        type=float,
        nargs="+",
        default=[1],
        help="the dataset sizes for annotations, as multiples of COCO train2017",
    )
    group.add_argument("--model", help="the top-down model for video")
    group.add_argument("--video", type=Path, help="the file for video")
    group.add_argument(
        "--frames", type=_parse_positive_int, default=450, help="the most frames for video"
    )
    return parser


def run_benchmarks(
    args: argparse.Namespace, recipe_flags: Sequence[str], scratch_directory: Path
) -> Iterator[BenchmarkResult]:
    """Yield the results of the benchmarks in `args.only`, in that order.

    Raises:
        InputError: for an invalid recipe or dataset, a failed command, or a peer that disagrees.
    """
    deadline = None if args.deadline is None else time.monotonic() + args.deadline
    comparisons = _create_comparisons(args, scratch_directory, deadline)
    recipes = {name: components.load_recipe_with_flags(name, recipe_flags) for name in args.recipe}

    for benchmark in args.only:
        if benchmark in _COMPARISONS:
            yield from _COMPARISONS[benchmark](comparisons)
        elif benchmark in _COMPONENT_BENCHMARKS:
            dataset = open_dataset(_prepare_data(args.data, scratch_directory), "train")
            for recipe in recipes.values():
                yield from _COMPONENT_BENCHMARKS[benchmark](recipe, dataset, args.seconds)
        elif benchmark == "training":
            data_path = _prepare_data(args.data, scratch_directory)
            cases = _create_training_cases(recipes, recipe_flags, data_path)
            yield from run_comparison("training step", cases, None, args.seconds, deadline)
        elif benchmark == "annotations":
            from benchmarks.annotations import benchmark_annotations  # needs psutil

            yield from benchmark_annotations(args.times)
        elif benchmark == "video":
            check_input(args.model and args.video, "--only video needs --model and --video")
            yield from benchmark_video(args.model, args.video, args.frames)
        elif benchmark == "startup":
            for name, recipe in recipes.items():
                yield from commands.benchmark_startup(scratch_directory, name, recipe, recipe_flags)
        else:
            yield from commands.benchmark_data_commands(scratch_directory, args.counts)
            for name, recipe in recipes.items():
                yield from commands.benchmark_model_commands(
                    scratch_directory, name, recipe, args.counts
                )


def main() -> None:
    """Run the benchmarks, and exit with status 1 if any case could not be timed."""
    parser = create_parser()
    args, recipe_flags = parser.parse_known_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the workers share one GPU
    try:
        if args.help:
            parser.print_help()
            print(f"\nThe fields of the recipe {args.recipe[0]}:\n")
            parse_recipe(args.recipe[0], ["--help"])
            parser.exit()
        results = _report_benchmarks(args, recipe_flags)
    except InputError as error:
        parser.exit(1, f"error: {error}\n")
    parser.exit(1 if any(result.seconds is None for result in results) else 0)


def _report_benchmarks(
    args: argparse.Namespace, recipe_flags: Sequence[str]
) -> list[BenchmarkResult]:
    runtime.enable_compilation_cache()
    hardware = f"{runtime.describe_devices()}, {get_cpu_count()} host cores, jax {jax.__version__}"
    logger.info(f"on {hardware}")
    results = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        for result in run_benchmarks(args, recipe_flags, Path(scratch_directory)):
            results.append(result)
            if args.json:
                logger.info(str(result))
            else:
                print(result, flush=True)
    if args.json:
        print(json.dumps({"hardware": hardware, "rows": [asdict(result) for result in results]}))
    return results


def _create_comparisons(
    args: argparse.Namespace, scratch_directory: Path, deadline: float | None
) -> PeerComparisons:
    has_gpu = runtime.has_accelerator()
    default_batch_sizes = [16, 32] if has_gpu else [2]
    return PeerComparisons(
        scratch_directory=scratch_directory,
        input_size=args.side,
        batch_sizes=default_batch_sizes if args.batch_sizes is None else args.batch_sizes,
        instance_counts=args.people,
        use_torch_compile=has_gpu if args.compile is None else args.compile,
        min_seconds=args.seconds,
        deadline=deadline,
    )


def _create_training_cases(
    recipes: Mapping[str, Recipe], recipe_flags: Sequence[str], data_path: str | Path
) -> list[BenchmarkCase]:
    """Return one case for each recipe. The first is the baseline of the others' ratios."""
    return [
        BenchmarkCase(
            name,
            partial(components.create_training_workload, name, recipe_flags, data_path),
            components.get_batch_size(recipe),
            is_baseline=index == 0,
        )
        for index, (name, recipe) in enumerate(recipes.items())
    ]


def _prepare_data(data_path: str | None, scratch_directory: Path) -> str | Path:
    """Return `data_path`, or else the path of a synthetic dataset that is written on first use."""
    if data_path:
        return data_path
    if not get_annotation_path(scratch_directory, "train").exists():
        write_split(scratch_directory, "train", _SYNTHETIC_IMAGE_COUNT, seed=0)
    return scratch_directory


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


if __name__ == "__main__":
    main()
