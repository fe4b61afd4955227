"""Small networks, datasets and helpers that the tests share."""

import contextlib
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.config import Preprocessing
from crnet_jax.methods.associative_embedding.config import (
    AssociativeEmbeddingConfig,
    AssociativeEmbeddingDecoderConfig,
)
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from crnet_jax.methods.topdown_heatmap.config import TopDownHeatmapHeadConfig
from crnet_jax.structures.known_skeletons import COCO
from experiments.api import TopDownRecipe
from experiments.cli import main as cli
from input_pipeline.formats.registry import open_dataset

ROOT = Path(__file__).parents[2]

TINY_BACKBONE = HRNetConfig(width=4, stem_width=4, stage_modules=(1,), blocks=1)
TINY_HEAD = HeatmapHeadConfig(refined_blocks=1)
TINY_BACKBONE_FLAGS = (
    *("--network.width", 4, "--network.stem-width", 4, "--network.stage-modules", 1),
    *("--network.blocks", 1),
)
TINY_NETWORK_FLAGS = (*TINY_BACKBONE_FLAGS, "--network.refined-blocks", 1)
TINY_FLAGS = (*TINY_NETWORK_FLAGS, "--input-size", 64, "--batch-size", 4, "--init", "none")
TINY_CLGS = ResNetConfig("pyconv", (1, 1, 1, 1), 4, "multiply")
TINY_TOP_DOWN_HEAD = TopDownHeatmapHeadConfig(head_widths=(8, 8, 8))
TINY_RESNET_FLAGS = (
    *("--network.width", 4, "--network.depths", 1, 1, 1, 1, "--network.head-widths", 8, 8, 8),
)
PAWS = ["nose", "left_paw", "right_paw", "neck", "tail"]


def create_tiny_config(
    skeleton=COCO, input_size=64, backbone=TINY_BACKBONE, head=TINY_HEAD, **decoder_settings
):
    """Return the config of a tiny bottom-up model."""
    return AssociativeEmbeddingConfig(
        backbone=backbone,
        head=head,
        skeleton=skeleton,
        preprocessing=Preprocessing(input_size),
        decoder=AssociativeEmbeddingDecoderConfig(**decoder_settings),
    )


def create_tiny_top_down_config(
    skeleton=COCO, input_size=64, backbone=TINY_CLGS, head=TINY_TOP_DOWN_HEAD
):
    """Return the config of a tiny top-down model."""
    recipe = TopDownRecipe(input_size=input_size, backbone=backbone, head=head)
    return recipe.create_model_config(skeleton)


class Result(NamedTuple):
    """The exit status and the output of a command."""

    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        """The parsed stdout. Reading it asserts that the command succeeded."""
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def assert_fails_with(self, *fragments):
        """Assert a non-zero exit status, an empty stdout, and every fragment on stderr."""
        assert fragments, "fragments must identify the cause of the failure, got none"
        assert self.status != 0, f"the command succeeded: {self.stdout}"
        assert self.stdout == ""
        for fragment in fragments:
            assert str(fragment) in self.stderr, self.stderr


def run_crnet(*arguments):
    """Run `crnet` with `arguments` and `--json` in this process, and return its `Result`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            status = cli.run([*map(str, arguments), "--json"])
        except SystemExit as system_exit:
            status = system_exit.code
    return Result(status, stdout.getvalue(), stderr.getvalue())


def run_python(*arguments, device_count=1, cwd=ROOT, **variables):
    """Run a new Python interpreter, and return its `Result`.

    Args:
        *arguments: the interpreter's command line.
        device_count: the number of simulated CPU devices.
        cwd: the working directory.
        **variables: additional environment variables.
    """
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600
    )
    return Result(process.returncode, process.stdout, process.stderr)


def write_dataset(directory, names=PAWS, image_count=4, modify_content=None, seed=0):
    """Write a COCO dataset of gray 80x60 noise images with two instances each.

    Args:
        directory: the output directory, for `0.png`, `1.png`, ... and `labels.json`.
        names: the keypoint names.
        image_count: the number of images.
        modify_content: a callback that changes the annotation file's content before it is written.
        seed: the seed of the pixels and the keypoints.

    Returns:
        The path of `labels.json`.
    """
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "keypoints": names}]}
    for index in range(image_count):
        pixels = rng.integers(100, 150, (60, 80, 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        image = {"id": index + 1, "file_name": f"{index}.png", "width": 80, "height": 60}
        content["images"].append(image)
        for left in (5, 45):
            points = rng.integers(0, 30, (len(names), 2)) + np.array([left, 15])
            content["annotations"].append(
                {
                    "id": len(content["annotations"]) + 1,
                    "image_id": image["id"],
                    "category_id": 1,
                    "keypoints": [value for x, y in points.tolist() for value in (x, y, 2)],
                    "bbox": [left, 15, 30, 30],
                    "area": 500,
                    "iscrowd": 0,
                }
            )
    if modify_content:
        modify_content(content)
    return write_json_file(directory / "labels.json", content)


def read_coco(path):
    """Return the train split of the dataset at `path`."""
    return open_dataset(path, "train")


def compute_relative_error(actual, expected):
    """Return the L2 norm of `actual - expected`, relative to that of `expected`."""
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def write_json_file(path, content):
    """Write `content` as JSON, and return `path`."""
    path.write_text(json.dumps(content))
    return path
