"""`crnet export`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

from crnet_jax.errors import check_input
from experiments.cli.arguments import ModelArgument, ModelFlags
from experiments.cli.flag_types import (
    LOCAL_PATH,
    POSITIVE_INT,
    Switch,
    create_choice_spec,
    create_value_spec,
    describe_flag,
)
from experiments.cli.parsing import CommandArguments
from experiments.reporting.reports import Report

if TYPE_CHECKING:
    from crnet_jax.export.functions import ExportFunction
    from crnet_jax.inference.estimator import Estimator

_MAX_IMAGE_SIDE = 8192
_MAX_BOX_COUNT = 256
_MAX_BATCH_SIZE = 1024
_FORMATS = "stablehlo", "onnx"


def _parse_image_size(text: str) -> tuple[int, int]:
    """Parse `WxH` into (height, width)."""
    match = re.fullmatch(r"(\d+)x(\d+)", text)
    if not match or not all(1 <= int(side) <= _MAX_IMAGE_SIDE for side in match.groups()):
        raise ValueError(f"must be like 1280x720, within 1..{_MAX_IMAGE_SIDE}, got {text}")
    return int(match[2]), int(match[1])


def _parse_batch_size(text: str) -> int | str:
    if text == "dynamic":
        return text
    if not text.isdecimal() or not 1 <= int(text) <= _MAX_BATCH_SIZE:
        raise ValueError(f"must be dynamic, or within 1..{_MAX_BATCH_SIZE}, got {text}")
    return int(text)


@dataclass(frozen=True, kw_only=True)
class Arguments(CommandArguments):
    """Write a model as one StableHLO or ONNX file, which maps an image to its poses."""

    model: ModelArgument
    out: Annotated[Path, LOCAL_PATH, tyro.conf.arg(metavar="FILE")]
    """The file to write."""
    format: Annotated[
        str | None, create_choice_spec(_FORMATS), describe_flag(default="the suffix of --out")
    ] = None
    """The file format."""
    image_size: Annotated[
        tuple[int, int] | None,
        create_value_spec(_parse_image_size, "WxH"),
        describe_flag(default="the network's input size"),
    ] = None
    """The size of the input image."""
    box_count: Annotated[int | None, POSITIVE_INT, describe_flag(default="1")] = None
    """Top-down: the number of input boxes."""
    batch_size: Annotated[
        int | Literal["dynamic"] | None,
        create_value_spec(_parse_batch_size, "N|dynamic"),
        describe_flag(default="one image"),
    ] = None
    """The size of a batch axis on all inputs and outputs."""
    network_only: Switch = False
    """Leave out resizing, the flip test and decoding, for a runtime with few operators."""
    inference: tyro.conf.OmitArgPrefixes[ModelFlags]


def run(args: Arguments) -> Report:
    """Export the model to `args.out`, and return a report of the file's inputs."""
    from crnet_jax import load
    from crnet_jax.export.formats import export_stablehlo
    from crnet_jax.io.files import write_atomically
    from crnet_jax.io.outputs import claim_output

    suffix = args.out.suffix.lower().removeprefix(".")
    file_format = _select_format(args, suffix)
    box_count = args.box_count or 1
    check_input(
        box_count <= _MAX_BOX_COUNT,
        f"--box-count must be at most {_MAX_BOX_COUNT}, got {box_count}",
    )
    # "auto" would depend on this machine, but the file runs on other hardware.
    precision = "bfloat16" if args.inference.precision == "bfloat16" else "float32"
    check_input(
        file_format != "onnx" or precision == "float32",
        f"ONNX export supports only float32, got --precision {precision}",
    )
    load_options = args.inference.to_keywords()
    load_options["precision"] = precision

    def can_replace(path: Path) -> bool:
        return path.is_file() and suffix == file_format

    with claim_output(args.out, f"a .{file_format} file", can_replace):
        estimator = load(args.model, **load_options)
        exported = _create_function(args, estimator)
        if file_format == "onnx":
            _write_onnx_files(args.out, estimator, exported)
        else:
            write_atomically(args.out, export_stablehlo(estimator, exported))

    input_shapes = {
        name: [size if isinstance(size, int) else str(size) for size in array.shape]
        for name, array in exported.signature.items()
    }
    outputs = "heatmaps" if args.network_only else "keypoints, keypoint_scores and scores"
    fields = {
        "file": str(args.out),
        "format": file_format,
        "inputs": input_shapes,
        "joints": estimator.config.skeleton.names,
    }
    inputs = " and ".join(
        f"{name} {array.dtype}{list(array.shape)}" for name, array in exported.signature.items()
    )
    return Report(fields, f"wrote {args.out}: from {inputs} to {outputs}")


def _create_function(args: Arguments, estimator: Estimator) -> ExportFunction:
    """Return the function that `args` selects, and reject or log the flags that it ignores."""
    from crnet_jax.export.functions import create_network_function, create_pose_function
    from crnet_jax.log import logger

    config = estimator.config
    image_shape = args.image_size or config.preprocessing.input_shape
    if args.network_only:
        check_input(
            not args.box_count, f"--network-only takes no boxes, got --box-count {args.box_count}"
        )
        for name in args.inference.to_keywords().keys() - {"precision", "input_size"}:
            logger.warning(f"the test setting {name} has no effect with --network-only")
        return create_network_function(estimator, image_shape, args.batch_size or 1)
    check_input(
        config.requires_boxes or not args.box_count,
        f"a {config.system} model takes no boxes, got --box-count {args.box_count}",
    )
    if config.requires_boxes and args.inference.max_people:
        logger.warning(
            f"--max-people has no effect: a {config.system} export gives one pose for each box"
        )
    return create_pose_function(estimator, image_shape, args.box_count or 1, args.batch_size)


def _write_onnx_files(path: Path, estimator: Estimator, exported: ExportFunction) -> None:
    """Write the model to `path`. Weights that do not fit into it go into a file beside it."""
    from crnet_jax.export.formats import can_embed_weights, export_onnx
    from crnet_jax.io.files import write_atomically
    from crnet_jax.log import logger

    data_path = path.with_name(f"{path.name}.data")
    data_file_name = None if can_embed_weights(estimator) else data_path.name
    check_input(
        data_file_name is None or path.exists() or not data_path.exists(),
        f"{data_path}: already exists without {path.name}; choose another output path",
    )
    model, data = export_onnx(estimator, exported, data_file_name)
    if data is not None:
        write_atomically(data_path, data)
        logger.info(f"the weights are in {data_path}, which must stay beside the model")
    write_atomically(path, model)


def _select_format(args: Arguments, suffix: str) -> str:
    """Return --format or else the output's `suffix`, which must not name different formats."""
    file_format = args.format or suffix or "stablehlo"
    hint = f".{args.format}" if args.format else ".stablehlo or .onnx, or pass --format"
    check_input(
        file_format in _FORMATS and (suffix == file_format or suffix not in _FORMATS),
        f"{args.out}: the formats are stablehlo and onnx; name the file {hint}",
    )
    return file_format
