"""The arguments that several commands share, and the parser of a recipe's flags."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from crnet_jax.config import Precision
from crnet_jax.errors import escape_line
from crnet_jax.io.files import parse_path
from crnet_jax.methods.associative_embedding.config import Subpixel
from crnet_jax.weights.model_zoo import MODEL_NAMES
from experiments.api.recipe import Recipe
from experiments.api.recipe_loading import RECIPES, load_recipe
from experiments.cli.flag_types import POSITIVE_INT, create_list_spec, describe_flag
from experiments.cli.parsing import run_tyro

RECIPE_HELP = f"A .py file or a module that defines RECIPE, or one of {', '.join(RECIPES)}."
MODEL_HELP = (
    "A model directory or a training workdir, on disk or on gs://; a Hugging Face name or "
    f"directory of a ViTPose checkpoint; or one of {', '.join(MODEL_NAMES)}."
)
DATA_HELP = (
    "A COCO-style, YOLO-pose, MPII or prepared dataset, or a DeepLabCut, Lightning Pose or SLEAP "
    "project: its directory, or one annotation file."
)
MAX_INSTANCES_HELP = "The maximum number of instances in an image; the highest scores are kept."

ModelArgument = Annotated[
    str, tyro.conf.Positional, tyro.conf.arg(metavar="MODEL", help=MODEL_HELP)
]
DataArgument = Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA", help=DATA_HELP)]
DataFlag = Annotated[str, tyro.conf.arg(metavar="DATA", help=DATA_HELP)]
ImagesFlag = Annotated[
    Path | None, describe_flag("DIR", help="The image directory, if not in the default location.")
]
SigmasFlag = Annotated[
    list[float] | None,
    create_list_spec(float, "S"),
    describe_flag(default="the data's", help="OKS sigmas: one for all keypoints, or one for each."),
]

ScoreCutoffFlag = Annotated[
    float,
    tyro.conf.arg(
        metavar="S", help="Also report the errors of the keypoints that score S or more."
    ),
]

# Each occurrence of such a flag appends one list of values.
_DatasetLists = tyro.conf.UseAppendAction[
    tuple[Annotated[list[str], create_list_spec(str, "DATA")], ...]
]
_DirectoryLists = tyro.conf.UseAppendAction[
    tuple[Annotated[list[Path], create_list_spec(Path, "DIR")], ...]
]


@dataclass(frozen=True)
class TrainingDataFlags:
    """The training and validation data."""

    data: Annotated[_DatasetLists, tyro.conf.arg(help=f"{DATA_HELP} Several are combined.")] = ()
    images: _DirectoryLists = ()
    """The image directory of all datasets or of each, if not in the default location."""
    val_data: _DatasetLists = ()
    """As --data, or none. By default, its val split or else a held-out fraction of it."""
    val_images: _DirectoryLists = ()
    """As --images, for validation."""
    sigmas: SigmasFlag = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the values as keyword arguments of `experiments.api.train`."""
        return {
            "data": _concatenate_lists(self.data),
            "images": _concatenate_lists(self.images),
            "val_data": _concatenate_lists(self.val_data),
            "val_images": _concatenate_lists(self.val_images),
            "sigmas": self.sigmas,
        }


@dataclass(frozen=True)
class DistributedFlags:
    """By default, the processes of srun or a TPU pod, or else only this one."""

    coordinator: Annotated[str | None, describe_flag("HOST:PORT")] = None
    """The address of process 0, and a free port on it."""
    num_processes: Annotated[int | None, POSITIVE_INT, describe_flag()] = None
    """The process count. 1 runs a single process, even under srun."""
    process_id: Annotated[int | None, describe_flag("I")] = None
    """The index of this process, from 0 to N - 1."""

    def initialize_processes(self) -> AbstractContextManager[None]:
        """Return a context in which this process is connected to the others."""
        from crnet_jax import distributed

        return distributed.initialize_distributed(
            self.coordinator, self.num_processes, self.process_id
        )


@dataclass(frozen=True)
class ModelFlags:
    """Test settings. Those that are omitted keep the model's values."""

    flip: Annotated[bool | None, describe_flag()] = None
    """Average with the prediction on the horizontally flipped image."""
    subpixel: Annotated[Subpixel | None, describe_flag()] = None
    """The sub-pixel refinement of a keypoint's position."""
    max_people: Annotated[
        int | None,
        POSITIVE_INT,
        describe_flag(help=MAX_INSTANCES_HELP),
        tyro.conf.arg(aliases=["--max-instances"]),
    ] = None
    input_size: Annotated[int | None, POSITIVE_INT, describe_flag()] = None
    """An image's short side, or a crop's height."""
    precision: Annotated[Precision | None, describe_flag()] = None
    """The network's compute type."""
    scales: Annotated[list[float] | None, create_list_spec(float, "S"), describe_flag()] = None
    """Tags: the scales of a multi-scale test, such as 0.5 1 2."""
    peaks_from: Annotated[Literal["coarse", "refined"] | None, describe_flag()] = None
    """Tags: the heatmap on which keypoints are detected."""
    threshold: Annotated[float | None, describe_flag()] = None
    """Bottom-up: the minimum score of a detected keypoint, or of an instance's center."""
    tag_threshold: Annotated[float | None, describe_flag()] = None
    """Tags: the maximum tag distance between a keypoint and its instance."""
    joint_threshold: Annotated[float | None, describe_flag()] = None
    """Top-down: the minimum score of a keypoint that counts in its instance's score."""
    blur_sigma: Annotated[float | None, describe_flag()] = None
    """Top-down: the standard deviation of the blur before dark, in heatmap cells."""

    def to_keywords(self) -> dict[str, Any]:
        """Return the flags that were given, as keyword arguments of `crnet_jax.load`."""
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True)
class InferenceFlags(ModelFlags):
    """Test settings. Those that are omitted keep the model's values."""

    detector: Annotated[str | None, describe_flag("NAME")] = None
    """Top-down: a Hugging Face name or directory, such as facebook/detr-resnet-50."""
    detector_label: Annotated[str | None, describe_flag("LABEL", default="person")] = None
    """Top-down: the class to detect."""
    box_threshold: Annotated[float | None, describe_flag(default="0; 0.5 for a detector")] = None
    """Top-down: the minimum score of a box."""
    nms_threshold: Annotated[float | None, describe_flag()] = None
    """Top-down and instance heatmaps: the OKS above which a pose suppresses a lower-scoring one."""
    batch_size: Annotated[int | None, POSITIVE_INT, describe_flag()] = None
    """The number of images or crops in a batch, over all devices."""

    @property
    def requests_detector(self) -> bool:
        """Whether a flag asks for a detector's boxes."""
        return bool(self.detector or self.detector_label)


def parse_recipe(name: str, flags: Sequence[str], workdir: str | None = None) -> Recipe:
    """Load a recipe, and override exactly the settings that `flags` set.

    Args:
        name: a built-in recipe, or a Python file or module that defines `RECIPE`.
        flags: command-line arguments, such as `["--network.width", "48"]`.
        workdir: a run to resume, if any. The flags are those of the method that it has.

    Raises:
        InputError: if there is no such recipe.
        SystemExit: with status 2, after printing why a flag or its value is invalid.
    """
    recipe = load_recipe(name)
    if not flags:
        return recipe
    if workdir and recipe.previous_recipe:
        from crnet_jax.training.workdir import read_resumable_settings

        if stored_settings := read_resumable_settings(parse_path(workdir)):
            recipe = recipe.select_stored_recipe(stored_settings)
    parsed = run_tyro(
        type(recipe),
        flags,
        default=recipe,
        prog=f"crnet train {escape_line(name)}",
        config=(tyro.conf.AvoidSubcommands,),
    )
    defaults = dict(_list_settings(recipe))
    values = dict(_list_settings(parsed))
    # A flag that repeats the recipe's value is an override too, so comparing is not enough.
    names = {_get_setting_name(flag, defaults) for flag in flags if flag.startswith("--")}
    return recipe.with_overrides(
        {name: value for name, value in values.items() if name in names or value != defaults[name]}
    )


def parse_and_resolve_recipe(name: str, flags: Sequence[str]) -> Recipe:
    """Return the result of `parse_recipe`, and reject or log the flags that have no effect."""
    from experiments.api.overrides import resolve_overrides

    return resolve_overrides(parse_recipe(name, flags))


def _list_settings(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of each setting of the nested dataclass `config`."""
    for config_field in fields(config):
        if not config_field.init:
            continue
        name, value = config_field.name, getattr(config, config_field.name)
        if not is_dataclass(value):
            yield prefix + name, value
        elif not prefix and name in ("backbone", "head"):
            yield from _list_settings(value, "network.")
        else:
            yield from _list_settings(value, f"{prefix}{name}.")


def _get_setting_name(flag: str, settings: dict[str, Any]) -> str:
    """Return the dotted name of the setting that a valid `flag` sets."""
    name = flag.removeprefix("--").partition("=")[0].replace("-", "_")
    if name in settings:  # including a field whose own name starts with no_
        return name
    group, separator, field_name = name.rpartition(".")
    return group + separator + field_name.removeprefix("no_")


def _concatenate_lists[T](lists: Sequence[list[T]]) -> list[T]:
    return [item for items in lists for item in items]
