"""The settings that identify a run's data, and the data of runs from release 0.5 or earlier."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

import msgspec

from crnet_jax.log import logger
from crnet_jax.structures.skeleton import Skeleton
from input_pipeline.splits import Splits

_REGIONS_KEY = "boxes_and_masks"


def is_legacy_run(stored_settings: dict[str, Any] | None) -> bool:
    """Return whether `stored_settings` are those of a run that a release up to 0.5 started."""
    return stored_settings is not None and _REGIONS_KEY not in stored_settings


def describe_data(splits: Splits) -> dict[str, Any]:
    """Return the settings of run.json that identify `splits`, which must match on resume."""
    validation = splits.validation
    return {
        "skeleton": asdict(splits.train.get_labelled_skeleton()),
        "data": splits.train.compute_fingerprint(),
        "validation_data": validation.compute_fingerprint() if validation else None,
        _REGIONS_KEY: [
            split.compute_region_fingerprint() for split in (splits.train, validation) if split
        ],
    }


def open_legacy_splits(
    open_splits: Callable[..., Splits],
    stored_settings: dict[str, Any],
    sigmas: Sequence[float] | None,
) -> Splits:
    """Open a legacy run's data with the labels and the skeleton that it started with.

    Args:
        open_splits: opens the command's data, and takes the keyword `legacy`.
        stored_settings: the content of the run's run.json.
        sigmas: OKS sigmas that replace the stored ones, if any.
    """
    splits = open_splits(legacy=True)
    if splits.train.compute_fingerprint() != stored_settings["data"]:
        return splits  # `open_workdir` reports the mismatch
    logger.info(
        "this run started in release 0.5 or earlier, so its data is parsed as in that release"
    )
    skeleton = msgspec.convert(stored_settings["skeleton"], Skeleton).with_sigmas(sigmas)
    return replace(splits, train=replace(splits.train, skeleton=skeleton))
