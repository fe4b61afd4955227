"""The rules by which the recipe `auto` derives its settings from the labels and the hardware."""

import numpy as np

from crnet_jax import runtime
from crnet_jax.config import HEATMAP_STRIDE, round_input_size
from crnet_jax.config.model import (
    DEFAULT_MAX_INSTANCES,
    MAX_INPUT_SIZE,
    MAX_INSTANCES,
    get_size_multiple,
)
from experiments.api.recipe import DerivedSetting, Recipe
from input_pipeline.label_statistics import LabelStatistics, compute_label_statistics
from input_pipeline.splits import Splits

# In input pixels.
_MIN_EXTENT = 48
_MIN_CROP_SIZE = 96
_MAX_CPU_CROP_SIZE = 256
_MAX_ACCELERATOR_CROP_SIZE = 512

_MAX_UPSAMPLING = 2
_CROP_MARGIN = 1.2
_RELATIVE_SIGMA = 0.025
_SIGMA_RANGE = 1, 2
_MIN_FIXED_AXIS_CONCENTRATION = 0.9
_FIXED_AXIS_ROTATION = 15
_MIN_FULL_IMAGE_FRACTION = 0.8
_STEPS_PER_INSTANCE = 50
_STEP_RANGE = 3000, 30_000


def derive_settings(recipe: Recipe, splits: Splits) -> dict[str, DerivedSetting]:
    """Implement `Recipe.derive_settings`. The sizes follow an `input_size` that a user has set."""
    statistics = compute_label_statistics(splits.train)
    instance_count = splits.train.instance_count
    step_count = int(np.clip(_STEPS_PER_INSTANCE * instance_count, *_STEP_RANGE))
    return {
        **_derive_sizes(recipe, statistics),
        "augmentation.rotation": _derive_rotation(statistics),
        **_derive_instance_count(statistics, splits.max_instance_count),
        "steps": DerivedSetting(
            step_count, f"for {instance_count} labelled instances, unless --max-minutes lowers it"
        ),
    }


def _derive_sizes(recipe: Recipe, statistics: LabelStatistics) -> dict[str, DerivedSetting]:
    """Keep the images' resolution, unless the instances are too small, or too large for a crop."""
    short_side = statistics.short_side
    median_extent, large_extent = statistics.median_extent, statistics.large_extent
    multiple = get_size_multiple(recipe.backbone)
    max_crop_size = _MAX_ACCELERATOR_CROP_SIZE if runtime.has_accelerator() else _MAX_CPU_CROP_SIZE
    scale = 1.0
    if median_extent:
        scale = min(max(_MIN_EXTENT / median_extent, 1), _MAX_UPSAMPLING)
        scale = min(scale, max_crop_size / min(_CROP_MARGIN * large_extent, short_side))
    input_size = round_input_size(min(scale * short_side, MAX_INPUT_SIZE - multiple / 2), multiple)
    if "input_size" in recipe.overridden_names:
        input_size = recipe.input_size
    scale = input_size / short_side

    crop_size = max(_CROP_MARGIN * large_extent * scale, _MIN_CROP_SIZE)
    crop_size = min(round_input_size(crop_size, multiple), input_size)
    extent_cells = median_extent * scale / HEATMAP_STRIDE
    sigma = round(float(np.clip(_RELATIVE_SIGMA * extent_cells, *_SIGMA_RANGE)), 1)
    return {
        "input_size": DerivedSetting(
            input_size,
            f"{scale:.2f} times the images' short side, for instances of {median_extent:.0f} px",
        ),
        "augmentation.crop_size": DerivedSetting(
            crop_size, f"95% of the instances span at most {large_extent * scale:.0f} input pixels"
        ),
        "targets.sigma": DerivedSetting(
            sigma, f"the median instance spans {extent_cells:.0f} heatmap cells"
        ),
    }


def _derive_rotation(statistics: LabelStatistics) -> DerivedSetting:
    """Limit the rotation only for a close-up of an animal in a fixed orientation.

    An animal with room to turn may do so in a new video, even if no labelled frame shows it.
    """
    if statistics.axis_concentration < _MIN_FIXED_AXIS_CONCENTRATION:
        return DerivedSetting(180, "the instances' body axes point in many directions")
    if statistics.median_extent < statistics.short_side / 2:
        return DerivedSetting(180, "the instances are small enough to turn within the image")
    return DerivedSetting(_FIXED_AXIS_ROTATION, "the instances are large, with parallel body axes")


def _derive_instance_count(
    statistics: LabelStatistics, max_count: int
) -> dict[str, DerivedSetting]:
    """Return the count as a known number of instances if most images have it, else as no limit."""
    fraction = statistics.instance_counts[max_count] / statistics.instance_counts.total()
    is_constant = fraction >= _MIN_FULL_IMAGE_FRACTION
    count = max_count if is_constant else max(max_count, DEFAULT_MAX_INSTANCES)
    return {
        "decoder.max_people": DerivedSetting(
            min(count, MAX_INSTANCES),
            f"{fraction:.0%} of the images have the highest number of instances, {max_count}",
        ),
        "decoder.max_people_per_tile": DerivedSetting(
            not is_constant, f"that number is {'constant' if is_constant else 'variable'}"
        ),
    }
