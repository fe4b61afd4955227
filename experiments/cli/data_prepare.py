"""`crnet data prepare`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from crnet_jax.errors import check_input
from experiments.cli.arguments import DataArgument, ImagesFlag
from experiments.cli.flag_types import create_list_spec, describe_flag
from experiments.cli.parsing import CommandArguments
from experiments.reporting.reports import Report


@dataclass(frozen=True, kw_only=True)
class Arguments(CommandArguments):
    """Write a dataset as TFDS ArrayRecord shards, which --data reads from disk or gs://."""

    data: DataArgument
    out: Annotated[str, tyro.conf.arg(metavar="DIR")]
    """The local directory to create."""
    images: ImagesFlag = None
    split: Annotated[
        list[str] | None, create_list_spec(str, "NAME"), describe_flag(default="train and val")
    ] = None
    """The splits of a dataset directory."""


def run(args: Arguments) -> Report:
    """Write the shards, and return the image count of each split."""
    check_input(
        "://" not in args.out,
        f"--out must be a local path, got {args.out}; prepare on disk, then copy the directory "
        "with `gcloud storage cp -r`",
    )
    from input_pipeline.dataset import check_same_keypoints
    from input_pipeline.formats.registry import DatasetSource
    from input_pipeline.formats.tfds_builder import write_prepared_dataset

    source = DatasetSource(args.data, args.images)
    splits = {name: source.open(name) for name in args.split or source.default_splits}
    first_split = next(iter(splits.values()))
    if first_split.skeleton:
        for dataset in splits.values():
            check_same_keypoints(first_split.skeleton, dataset, skeleton_source=first_split.source)
    write_prepared_dataset(splits, Path(args.out))

    image_counts = {name: len(dataset.images) for name, dataset in splits.items()}
    text = ", ".join(f"{count} images as {name}" for name, count in image_counts.items())
    return Report({"dataset": args.out, "splits": image_counts}, f"wrote {args.out}: {text}")
