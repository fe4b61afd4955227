"""A recipe: every setting of a training run except the data."""

import functools
import os
import typing
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import msgspec
import tyro

from crnet_jax.backbones.base import BACKBONES, Backbone
from crnet_jax.checks import check_positive, check_range
from crnet_jax.config import MAX_INSTANCES, ModelConfig, Precision
from crnet_jax.errors import InputError, check_input
from crnet_jax.evaluation import DEFAULT_SCORE_CUTOFF
from crnet_jax.settings import find_differences
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.skeleton import Skeleton
from crnet_jax.training.config import IntervalConfig, OptimizerConfig

if TYPE_CHECKING:
    from input_pipeline.splits import Splits

NETWORK_FLAGS = tyro.conf.arg(name="network")
"""The backbone's and the head's fields share the prefix `network`, in flags and in run.json."""

BestMetric = Literal[
    "score", "mean_pixel_error", "rmse", "mean_pixel_error_above_cutoff", "rmse_above_cutoff"
]

# These adapt a run to its hardware, so they may change when it resumes.
_MUTABLE_SETTINGS = ("every", "precision", "accumulate", "remat", "keep_checkpoints")


class DerivedSetting(NamedTuple):
    """The value that a recipe derives for a setting, and the reason that it logs."""

    value: Any
    reason: str


@dataclass(frozen=True, kw_only=True)
class Recipe(ABC):
    """The settings of all methods. A subclass gives each config a type and a default."""

    init: str = "imagenet"
    """Initial weights: imagenet, none (random), a model, a checkpoint or a Hugging Face name."""
    shaped_by_init: bool = False
    """Take the network and the input size from the model of init, unless flags set them."""
    input_size: int = 512
    """The side of a training sample, and an image's short side at test time."""
    epochs: int = 300
    """The run's length, unless steps is set. The flag replaces a recipe's own steps."""
    steps: int | None = None
    """The run's total length. The learning rate schedule scales to it."""
    max_minutes: float | None = None
    """Lower the steps to those that this hardware runs in this time, by timing a few."""
    batch_size: int | None = None
    """Over all devices. None: the reference batch, rounded up to a multiple of the device count."""
    seed: int = 0
    """The seed of the initial weights, the shuffling, the augmentation and any dropout."""
    precision: Precision = "auto"
    """The network's compute type. auto: bfloat16 on accelerators, float32 on the CPU."""
    accumulate: int = 1
    """Micro-batches in a step. Each needs less memory, and has its own BN statistics."""
    remat: bool = False
    """Recompute activations in the backward pass, which needs far less memory."""
    keep_checkpoints: int = 2
    """The number of the newest checkpoints to keep."""
    best_metric: Annotated[BestMetric, tyro.conf.arg(metavar="METRIC")] = "score"
    """What selects best/: score, such as AP; mean_pixel_error or rmse; or either of those with the
    suffix _above_cutoff."""
    score_cutoff: float = DEFAULT_SCORE_CUTOFF
    """The minimum score of a keypoint in validation's errors above the cutoff."""
    method: str
    """The name of a registered method."""
    backbone: Backbone
    head: Any
    augmentation: Any
    targets: Any
    loss: Any
    decoder: Any
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    every: IntervalConfig = field(default_factory=IntervalConfig)
    overridden_names: tyro.conf.Suppress[frozenset[str]] = field(
        default=frozenset(), compare=False, repr=False
    )
    """The dotted names that `with_overrides` has set."""
    previous_defaults: tyro.conf.Suppress[Mapping[str, Any]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """This recipe's values in an earlier release, by dotted name, for the runs that have them."""
    previous_recipe: tyro.conf.Suppress[Recipe | None] = field(
        default=None, compare=False, repr=False
    )
    """This recipe in an earlier release, if it had another method, for the runs that have that."""

    def __post_init__(self) -> None:
        for name in ("epochs", "steps", "batch_size", "accumulate", "keep_checkpoints"):
            check_range(name, getattr(self, name), 1)
        if self.max_minutes is not None:
            check_positive("max_minutes", self.max_minutes)
        check_input(self.init, "init must not be empty; none starts from random weights")
        check_range("score_cutoff", self.score_cutoff, 0, 1)
        check_range("seed", self.seed, 0, 2**32 - 1)
        self.create_model_config(COCO)  # rejects an invalid network before any data is read

    @abstractmethod
    def create_model_config(
        self, skeleton: Skeleton, category_ids: tuple[int, ...] = ()
    ) -> ModelConfig:
        """Return the config of the model that this recipe trains on data with `skeleton`."""

    def create_reference_config(self) -> ModelConfig:
        """Return the config of weights from the training code of this network's authors."""
        return self.create_model_config(COCO)

    def without_added_parts(self) -> Self:
        """Return a copy with the network of PyTorch checkpoints, for `crnet import`."""
        return replace(self, backbone=self.backbone.without_added_parts())

    def resolve_defaults(self, init_sigma: float | None) -> Self:
        """Return a copy with values for the defaults that depend on `init`, for run.json.

        `init_sigma` is the target sigma of the pose model that the run starts from, if any.
        """
        return self

    def derive_settings(self, splits: Splits) -> dict[str, DerivedSetting]:
        """Return the defaults that depend on the data or the hardware, by dotted name."""
        return {}

    def get_model_fields(self, model: ModelConfig) -> dict[str, Any]:
        """Return the fields, besides the network, that `shaped_by_init` takes from `model`."""
        return {"input_size": model.preprocessing.input_size}

    def find_unused_settings(self) -> dict[str, str]:
        """Return the dotted name of each setting that the others disable, with the reason."""
        unused_fields = self.backbone.find_unused_fields()
        unused = {f"network.{name}": reason for name, reason in unused_fields.items()}
        if self.steps is not None:
            unused["epochs"] = f"steps is {self.steps}"
        if not self.optimizer.drops:
            unused["optimizer.drop_factor"] = "optimizer.drops is empty"
        if self.init in ("none", "imagenet"):
            unused["shaped_by_init"] = f"init is {self.init}"
        for name, value in asdict(self.create_model_config(COCO).decoder).items():
            if value != getattr(self.decoder, name):
                unused[f"decoder.{name}"] = f"this network and loss need {value}"
        return unused

    def to_settings(self) -> dict[str, Any]:
        """Return the recipe as nested dictionaries, with the keys of run.json."""
        settings = asdict(self)
        del settings["overridden_names"], settings["previous_defaults"], settings["previous_recipe"]
        settings["trunk"] = BACKBONES.get_name(type(self.backbone))
        settings["network"] = settings.pop("backbone") | settings.pop("head")
        return settings

    @classmethod
    def get_original_defaults(cls) -> dict[str, Any]:
        """Return, as `to_settings` does, the value that each setting had before it existed."""
        recipe = cls()  # type: ignore[call-arg]
        return recipe.with_defaults(recipe.previous_defaults).to_settings()

    def get_immutable_settings(self) -> dict[str, Any]:
        """Return those of `to_settings` that must stay the same when a run resumes."""
        settings = self.to_settings()
        return {name: settings[name] for name in settings if name not in _MUTABLE_SETTINGS}

    def get_setting(self, name: str) -> Any:
        """Return the value of the setting with the dotted `name`, as in `network.width`."""
        return functools.reduce(getattr, _to_field_path(name, self.head).split("."), self)

    def with_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with a user's values by dotted name, which `with_defaults` never changes.

        A dictionary sets only its own keys: `{"loss": {"alpha": 1}}` means `{"loss.alpha": 1}`.

        Raises:
            InputError: for an unknown name, or a value of the wrong type or range.
        """
        overrides = dict(_flatten_overrides(overrides))
        names = self.overridden_names | overrides.keys()
        if "epochs" in overrides and "steps" not in overrides:
            names -= {"steps"}  # these epochs replace an earlier override's steps
        return replace(self._with_settings(overrides), overridden_names=frozenset(names))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy with the values of `defaults`, by dotted name, except where overridden."""
        overrides = self._get_overrides()
        applicable_defaults = {
            name: value
            for name, value in defaults.items()
            if name.partition(".")[0] not in overrides
        }
        return self._with_settings(applicable_defaults | overrides)

    def select_stored_recipe(self, stored_settings: dict[str, Any]) -> Recipe:
        """Return `previous_recipe` with this one's overrides if the run has its method, or self."""
        if self.previous_recipe is None or self.previous_recipe.method != stored_settings["method"]:
            return self
        return self.previous_recipe.with_overrides(self._get_overrides())

    def with_stored_defaults(self, stored_settings: dict[str, Any]) -> Self:
        """Return a copy with those `previous_defaults` that the run of `stored_settings` has.

        A setting that the run did not store is older than its field, and has its previous default.
        """
        changed = {
            name for name, *_ in find_differences(stored_settings, {**self.previous_defaults})
        }
        return self.with_defaults(
            {name: value for name, value in self.previous_defaults.items() if name not in changed}
        )

    def with_instance_caps(self, instance_count: int) -> Self:
        """Return a copy with each `max_people` raised to `instance_count`, unless overridden."""
        caps = {
            f"{name}.max_people": max(config.max_people, min(instance_count, MAX_INSTANCES))
            for name, config in vars(self).items()
            if hasattr(config, "max_people")
        }
        return self.with_defaults(caps)

    def _get_overrides(self) -> dict[str, Any]:
        return {name: self.get_setting(name) for name in self.overridden_names}

    def _with_settings(self, settings: Mapping[str, Any]) -> Self:
        head = settings.get("head", self.head)
        return _replace_fields(
            self, {_to_field_path(name, head): value for name, value in settings.items()}
        )


def _flatten_overrides(overrides: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in overrides.items():
        if isinstance(value, Mapping):
            yield from _flatten_overrides(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _to_field_path(name: str, head: Any) -> str:
    """Replace the prefix `network` of a dotted `name` with `head` or `backbone`."""
    group, _, field_name = name.partition(".")
    if group != "network" or not field_name:
        return name
    return f"head.{field_name}" if field_name in vars(head) else f"backbone.{field_name}"


def _replace_fields(config: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """Return the dataclass `config` with `values` by dotted path, converted to its field types."""
    field_names = [config_field.name for config_field in fields(config)]
    changes = {}
    nested_values: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for path, value in values.items():
        name, _, nested_path = path.partition(".")
        check_input(
            name in field_names and (not nested_path or is_dataclass(getattr(config, name))),
            f"{prefix}{path} is not a setting of {type(config).__name__}, which has "
            f"{', '.join(field_names)}",
        )
        if nested_path:
            nested_values[name][nested_path] = value
        else:
            changes[name] = _convert_value(config, name, value, prefix + name)
    for name, group_values in nested_values.items():
        nested_prefix = "network." if name in ("backbone", "head") else f"{prefix}{name}."
        changes[name] = _replace_fields(
            changes.get(name, getattr(config, name)), group_values, nested_prefix
        )
    return replace(config, **changes)


def _convert_value(config: Any, name: str, value: Any, label: str) -> Any:
    field_type = typing.get_type_hints(type(config))[name]
    if field_type is Any:
        return value
    if isinstance(field_type, type) and is_dataclass(value) and isinstance(value, field_type):
        return value  # conversion would turn a subclass into `field_type`
    if isinstance(value, os.PathLike) and field_type is str:
        return os.fspath(value)
    try:
        return msgspec.convert(value, field_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{label} cannot be {value!r}: {error}") from error
