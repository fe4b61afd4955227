"""The `Backbone` extension point."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from crnet_jax.errors import InputError
from crnet_jax.registry import Registry

if TYPE_CHECKING:
    import flax.linen as nn
    import numpy as np
    from jax.typing import DTypeLike

ChannelOrder = Literal["rgb", "bgr"]


class FeatureInfo(NamedTuple):
    """Describes a feature map (N, H / stride, W / stride, channels)."""

    channels: int
    stride: int


class Backbone(ABC):
    """The config of a feature extractor, which builds its Flax module.

    A subclass is a frozen dataclass, registered with `@BACKBONES.register("name")`. Its fields are
    saved in the model's config.json and become `--network.*` flags. Only `feature_info` and
    `build_module` are required.

    Variable paths in this class are relative to the backbone's module, as in `stem/conv/kernel`.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]  # declares that every subclass is a dataclass

    added_parts: ClassVar[Mapping[str, str]] = {}
    """The name and path pattern of each optional part that pretrained weights may lack."""
    input_kernel_pattern: ClassVar[str | None] = None
    """Matches the paths of the kernels that read the image, to convert between RGB and BGR."""
    transposed_kernel_pattern: ClassVar[str | None] = None
    """Matches the paths of kernels that are transposed convolutions in PyTorch checkpoints."""
    no_weight_decay_pattern: ClassVar[str | None] = None
    """Matches the paths of parameters, such as embeddings, that weight decay skips. It always
    skips those with one axis."""
    reference_channel_order: ClassVar[ChannelOrder] = "rgb"
    """The channel order of the reference implementation's pose checkpoints. MMPose uses RGB."""

    @property
    @abstractmethod
    def feature_info(self) -> tuple[FeatureInfo, ...]:
        """The channels and stride of each feature map. The head reads the last one."""

    @abstractmethod
    def build_module(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        """Return a module from `(images, train)` to a list of the maps of `feature_info`.

        Its `images` are normalized, (N, H, W, 3) and of `dtype`. With `train`, it may update the
        `batch_stats` collection and draw random numbers with `make_rng`.

        Args:
            dtype: the compute type. Parameters stay float32.
            remat: whether to recompute activations in the backward pass, to save memory.
        """

    @property
    def size_multiple(self) -> int:
        """The number that must divide the input's height and width."""
        return max(feature.stride for feature in self.feature_info)

    @property
    def blocks_per_branch(self) -> int:
        """The number of residual blocks for a head that adds a resolution, as HigherHRNet's."""
        return 4

    def get_learning_rate_scale(self, path: str) -> float:
        """Return the factor on the learning rate of the parameter at `path`. 0 freezes it."""
        return 1.0

    def count_later_layers(self, path: str) -> int:
        """Return the exponent of `optimizer.layer_decay` for the parameter at `path`.

        That is the number of layers after it, with the head as one. By default, the whole backbone
        is one layer.
        """
        return 1

    def to_torch_key(self, path: str) -> str:
        """Return the key, in a PyTorch `state_dict`, of the variable at `path`."""
        raise InputError(
            f"the backbone {type(self).__name__} does not define to_torch_key, "
            "so it cannot load PyTorch weights"
        )

    def adapt_torch_tensors(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return a checkpoint's `tensors`, renamed or reshaped to fit `to_torch_key`.

        The head's tensors are among them, and must be returned unchanged.
        """
        return dict(tensors)

    def get_transformers_settings(self) -> dict[str, Any]:
        """Return the values that a Hugging Face config.json must not contradict, by key.

        These are the settings that the shapes of the tensors do not show.
        """
        return {}

    def get_imagenet_source(self) -> str:
        """Return the Hugging Face name or the path of the weights for `--init imagenet`."""
        raise InputError(
            f"the backbone {type(self).__name__} has no ImageNet weights; "
            "use --init none to start from random weights"
        )

    def get_weight_signature(self) -> dict[str, Any]:
        """Return the settings that must be equal for weights to transfer between two configs."""
        return {}

    def without_added_parts(self) -> Self:
        """Return the architecture of PyTorch checkpoints, which have none of `added_parts`."""
        return self

    def infer_checkpoint_config(self, tensors: Mapping[str, np.ndarray]) -> Self:
        """Return the architecture of the PyTorch checkpoint that has `tensors`."""
        return self.without_added_parts()

    def find_incompatible_parts(self, source: Self) -> set[str]:
        """Return the `added_parts` whose weights in `source` would compute something else here."""
        return set()

    def initialize_added_parts(
        self, variables: Mapping[str, np.ndarray], part_names: Collection[str]
    ) -> dict[str, np.ndarray]:
        """Return the variables to change, so that new parts leave a pretrained output as it is.

        Args:
            variables: the backbone's parameters by path, pretrained except in the new parts.
            part_names: the `added_parts` that have their random initial values.
        """
        return {}

    def find_unused_fields(self) -> dict[str, str]:
        """Return each field that has no effect with the other fields' values, and the reason."""
        return {}


BACKBONES: Registry[Backbone] = Registry(
    "backbone",
    {
        "hrnet": "crnet_jax.backbones.hrnet:HRNetConfig",
        "resnet": "crnet_jax.backbones.resnet:ResNetConfig",
        "vit": "crnet_jax.backbones.vit:ViTConfig",
    },
)
