"""Benchmarks the wall time of whole commands, from process start to exit, with a warm XLA cache."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.inputs import MIXED_SHAPES, write_synthetic_dataset
from benchmarks.timing import BenchmarkResult
from crnet_jax.errors import check_input
from crnet_jax.io.model_io import save_model
from crnet_jax.structures.known_skeletons import COCO
from experiments.api.initialization import create_random_weights
from experiments.api.recipe import Recipe
from experiments.api.recipe_loading import RECIPES
from input_pipeline.synthetic.stick_figures import get_annotation_path

_CRNET = "-m", "experiments"
# Its arguments are a model, a directory of images and any plugins.
_ESTIMATOR_SCRIPT = """
import crnet_jax, crnet_jax.plugins, pathlib, sys
for plugin in sys.argv[3:]:
    crnet_jax.plugins.load_plugin(plugin)
estimator = crnet_jax.load(sys.argv[1])
files = sorted(pathlib.Path(sys.argv[2]).iterdir())
estimator(files, [[[20, 20, 200, 300]]] * len(files) if estimator.config.requires_boxes else None)
"""


def benchmark_startup(
    scratch_directory: Path, recipe_name: str, recipe: Recipe, recipe_flags: Sequence[str]
) -> Iterator[BenchmarkResult]:
    """Yield the times of `--help`, of the first prediction, and of the first training step.

    `recipe` is the result of `recipe_name` and `recipe_flags`, which `crnet train` receives.

    Raises:
        InputError: if a command fails.
    """
    yield _time_command("crnet --help", [*_CRNET, "--help"])
    yield _time_command("crnet train --help", [*_CRNET, "train", "--help"])

    image_directory = _prepare_dataset(scratch_directory, 1) / "val"
    recipe_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    model_directory = _save_random_model(recipe_directory, recipe)
    plugins = _list_plugins(recipe_name)
    predict_command = ["-c", _ESTIMATOR_SCRIPT, model_directory, image_directory, *plugins]
    _run_command(predict_command)  # fills the compilation cache
    yield _time_command(f"{recipe_name}: first pose", predict_command)

    annotation_path = get_annotation_path(_prepare_dataset(scratch_directory, 8), "val")
    train_command = [
        *(*_CRNET, "train", recipe_name, "--data", annotation_path, "--val-data", "none"),
        *("--init", "none", "--batch-size", "2", "--stop-at", "1", *recipe_flags),
    ]
    _run_command([*train_command, "--workdir", recipe_directory / "cold"])
    yield _time_command(
        f"{recipe_name}: first training step and its checkpoint",
        [*train_command, "--workdir", recipe_directory / "warm"],
        image_count=2,
    )


def benchmark_model_commands(
    scratch_directory: Path, recipe_name: str, recipe: Recipe, image_counts: Sequence[int]
) -> Iterator[BenchmarkResult]:
    """Yield the times of `Estimator`, `crnet eval` and `crnet predict` at each of `image_counts`.

    Raises:
        InputError: if a command fails.
    """
    recipe_directory = Path(tempfile.mkdtemp(dir=scratch_directory))
    model_directory = _save_random_model(recipe_directory, recipe)
    plugins = _list_plugins(recipe_name)
    plugin_flags = [f"--plugin={plugin}" for plugin in plugins]
    eval_command = [*_CRNET, "eval", model_directory, *plugin_flags, "--data"]
    predict_flags = list(plugin_flags)
    if recipe.create_model_config(COCO).requires_boxes:
        predict_flags += ["--boxes", "whole-image"]
    # One image of each shape fills the compilation cache.
    _run_command([*eval_command, _prepare_dataset(scratch_directory, len(MIXED_SHAPES))])
    for image_count in image_counts:
        data_directory = _prepare_dataset(scratch_directory, image_count)
        inputs = model_directory, data_directory / "val"
        output_directory = recipe_directory / f"poses{image_count}"
        commands = {
            "Estimator": ["-c", _ESTIMATOR_SCRIPT, *inputs, *plugins],
            "eval": [*eval_command, data_directory],
            "predict": [*_CRNET, "predict", *inputs, "--out", output_directory, *predict_flags],
        }
        for title, command in commands.items():
            name = f"{recipe_name}: {title}, {image_count} images"
            yield _time_command(name, command, image_count)


def benchmark_data_commands(
    scratch_directory: Path, image_counts: Sequence[int]
) -> Iterator[BenchmarkResult]:
    """Yield the times of `crnet data check` and `crnet data prepare` at each of `image_counts`.

    Raises:
        InputError: if a command fails.
    """
    for image_count in image_counts:
        data_arguments = _prepare_dataset(scratch_directory, image_count), "--split", "val"
        check_command = [*_CRNET, "data", "check", *data_arguments]
        yield _time_command(f"data check, {image_count} images", check_command, image_count)
        output_directory = scratch_directory / f"prepared{image_count}"
        prepare_command = [*_CRNET, "data", "prepare", *data_arguments, "--out", output_directory]
        yield _time_command(f"data prepare, {image_count} images", prepare_command, image_count)


def _list_plugins(recipe_name: str) -> list[str]:
    """Return a user's recipe as a plugin, because it may register the classes of its model."""
    return [] if recipe_name in RECIPES else [recipe_name]


def _prepare_dataset(scratch_directory: Path, image_count: int) -> Path:
    """Return the directory of a synthetic dataset of mixed shapes, writing it on first use."""
    directory = scratch_directory / f"mixed{image_count}"
    if not directory.exists():
        write_synthetic_dataset(directory, image_count, MIXED_SHAPES)
    return directory


def _save_random_model(parent_directory: Path, recipe: Recipe) -> Path:
    config = recipe.create_model_config(COCO)
    directory = parent_directory / "model"
    save_model(directory, config, create_random_weights(config, recipe.seed).variables)
    return directory


def _time_command(name: str, arguments: Sequence[object], image_count: int = 1) -> BenchmarkResult:
    start_time = time.perf_counter()
    stderr = _run_command(arguments)
    seconds = time.perf_counter() - start_time
    program_count = stderr.count("Finished XLA compilation")  # also logged for a cache hit
    return BenchmarkResult(name, seconds, image_count, remark=f"{program_count} programs")


def _run_command(arguments: Sequence[object]) -> str:
    """Run Python with `arguments` and compilation logging, and return its stderr."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, env=os.environ | {"JAX_LOG_COMPILES": "1"}, capture_output=True, text=True
    )
    check_input(
        process.returncode == 0,
        f"`{shlex.join(command)}` failed with status {process.returncode}: "
        f"{(process.stdout + process.stderr)[-500:]}",
    )
    return process.stderr
