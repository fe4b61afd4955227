"""The `PoseMethod` extension point. It does not import Flax, which loader workers do not need."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.geometry import Shape
from crnet_jax.models.interface import Metrics, PoseArrays
from crnet_jax.registry import Registry

if TYPE_CHECKING:
    import flax.linen as nn

ForwardFunction = Callable[[jax.Array], Any]
"""From normalized images (N, H, W, 3) to the head's outputs."""


@dataclass(frozen=True)
class PoseMethod[Config: ModelConfig](ABC):
    """How keypoints are represented: the head, its targets and loss, and the decoder.

    A subclass is registered with `@METHODS.register("name")`, and a recipe selects it by that name.
    It works with any backbone. `outputs` are what its head returns, and `targets` what
    `encode_targets` returns; both are pytrees of arrays. Coordinates are pixels of the network's
    input. Variable paths are relative to the head's module.
    """

    config_class: ClassVar[type[ModelConfig]]
    head_parts: ClassVar[Mapping[str, str]] = {"head": ""}
    """The name and path pattern of each part that a warm start loads whole or not at all."""
    transposed_kernel_pattern: ClassVar[str | None] = None
    """Matches the paths of kernels that are transposed convolutions in PyTorch checkpoints."""

    config: Config

    @property
    def requires_boxes(self) -> bool:
        """Whether the network's input is a crop around one instance, or else the whole image."""
        return self.config.requires_boxes

    @abstractmethod
    def build_head(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        """Return a module from `(features, train)` to `outputs`, which have a `heatmaps` tuple.

        `features` are the backbone's maps. `dtype` and `remat` are as in `Backbone.build_module`.
        """

    @abstractmethod
    def encode_targets(
        self, keypoints: np.ndarray, shape: Shape, loss_mask: np.ndarray | None, target_config: Any
    ) -> Any:
        """Return one sample's `targets`, as NumPy arrays whose shapes do not depend on the sample.

        Args:
            keypoints: (N, K, 3): x, y and a flag that is positive where labelled. N is 1 for crops.
            shape: the sample's height and width.
            loss_mask: (H/4, W/4) bool, False on crowds and unlabelled instances; None for no mask.
            target_config: the recipe's `targets`.
        """

    @abstractmethod
    def render_targets(self, targets: Any, shape: Shape) -> Any:
        """Return the `outputs` of a perfect network for one sample, without a batch axis.

        The ceiling AP and `crnet data show` decode these.
        """

    @abstractmethod
    def compute_loss(self, outputs: Any, targets: Any, loss_config: Any) -> Metrics:
        """Return `loss` and any other scalars to log, for a batch and the recipe's `loss`."""

    @abstractmethod
    def merge_flipped(self, outputs: Any, flipped_outputs: Any) -> Any:
        """Combine the `outputs` of a batch with those of its horizontally flipped images."""

    @abstractmethod
    def decode(self, outputs: Any, content_sizes: jax.Array) -> PoseArrays:
        """Return poses with a leading batch axis. A method that requires boxes has one slot.

        Args:
            outputs: from the head, `merge_flipped` or `render_targets`, for N images.
            content_sizes: (N, 2): the height and width of each centered image, without padding.
        """

    def predict(
        self, forward: ForwardFunction, images: jax.Array, content_sizes: jax.Array
    ) -> PoseArrays:
        """Run the network on normalized `images` (N, H, W, 3), and decode as in `decode`."""
        return self.decode(self.run_flip_test(forward, images), content_sizes)

    def run_flip_test(self, forward: ForwardFunction, images: jax.Array) -> Any:
        """Return the `outputs` for `images` (N, H, W, 3), with the flip test if it is enabled."""
        if self.config.flip_test_indices is None:
            return forward(images)
        # Interleaved, so that both views of an image stay on one device.
        views = jnp.stack([images, images[:, :, ::-1]], axis=1).reshape(-1, *images.shape[1:])
        pairs = jax.tree.map(lambda x: x.reshape(-1, 2, *x.shape[1:]), forward(views))
        return self.merge_flipped(
            jax.tree.map(lambda x: x[:, 0], pairs), jax.tree.map(lambda x: x[:, 1], pairs)
        )

    def get_loss_mask(self, targets: Any) -> np.ndarray | None:
        """Return the (H/4, W/4) bool mask of the cells that the loss covers, if there is one."""
        return None

    def diagnose_training(self, metric_sums: Mapping[str, float]) -> str | None:
        """Return a warning if the metrics of `compute_loss` show that training has failed.

        `metric_sums` are their sums over the samples of a late part of the run.
        """
        return None

    def find_incompatible_parts(self, source: ModelConfig, mismatched: set[str]) -> set[str]:
        """Return the `head_parts` that a warm start must not load from the model of `source`.

        `mismatched` are the parts whose variables are missing there, or have other shapes.
        """
        has_same_keypoints = source.skeleton.has_same_keypoints(self.config.skeleton.names)
        return mismatched if has_same_keypoints and not source.trunk_only else set(self.head_parts)

    def initialize_added_parts(self, loaded: Collection[str]) -> dict[str, np.ndarray]:
        """Return parameters by path with which new parts keep the output of the `loaded` ones."""
        return {}

    def infer_checkpoint_config(self, tensors: Mapping[str, np.ndarray]) -> ModelConfig:
        """Return the config for a PyTorch checkpoint's `tensors`: by default, only a backbone."""
        backbone = self.config.backbone.infer_checkpoint_config(tensors)
        return replace(self.config, backbone=backbone, trunk_only=True)

    def to_torch_key(self, path: str) -> str:
        """Return the key, in a PyTorch `state_dict`, of the head's variable at `path`."""
        raise InputError(
            f"the method {self.config.method} does not define to_torch_key, "
            "so it cannot load a PyTorch head"
        )


METHODS: Registry[PoseMethod] = Registry(
    "method",
    {
        "associative_embedding": (
            "crnet_jax.methods.associative_embedding.method:AssociativeEmbedding"
        ),
        "instance_heatmap": "crnet_jax.methods.instance_heatmap.method:InstanceHeatmap",
        "topdown_heatmap": "crnet_jax.methods.topdown_heatmap.method:TopDownHeatmap",
    },
)


def create_method(config: ModelConfig) -> PoseMethod:
    """Return the method that `config` names.

    Raises:
        InputError: if it is not registered, or takes another type of config.
    """
    method_class = METHODS.get_class(config.method)
    check_input(
        isinstance(config, method_class.config_class),
        f"the method {config.method!r} needs a recipe that creates a "
        f"{method_class.config_class.__name__}, got a {type(config).__name__}",
    )
    return method_class(config)
