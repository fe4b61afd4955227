"""The config of a vision transformer (Dosovitskiy et al., 2021), such as DINOv2's or ViTPose's."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from crnet_jax.backbones.base import Backbone, FeatureInfo
from crnet_jax.backbones.torch_keys import RewriteRules, apply_rules
from crnet_jax.checks import check_positive, check_range
from crnet_jax.errors import InputError, check_input

if TYPE_CHECKING:
    import flax.linen as nn
    import numpy as np
    from jax.typing import DTypeLike

# To timm's keys.
_TORCH_KEY_RULES: RewriteRules = {
    r"^patch_embedding/": "patch_embed.proj.",
    r"^position_embedding$": "pos_embed",
    r"^class_token$": "cls_token",
    r"^register_tokens$": "reg_token",
    r"^block(\d+)/": r"blocks.\1.",
    r"(qkv|proj)/": r"attn.\1/",
    r"(fc\d)/": r"mlp.\1/",
    r"layer_scale(\d)$": r"ls\1.gamma",
    r"(kernel|scale)$": "weight",
    r"/": ".",
}

_SIZE_NAMES = {(384, 12, 6): "small", (768, 12, 12): "base", (1024, 24, 16): "large"}


@dataclass(frozen=True)
class ViTConfig(Backbone):
    """DINOv2's ViT-S/14 by default. Its one feature map has the stride patch_size."""

    input_kernel_pattern: ClassVar[str] = r"^patch_embedding/kernel"
    no_weight_decay_pattern: ClassVar[str] = r"^(position_embedding|class_token|register_tokens)$"

    width: int = 384
    """Channels of each token."""
    depth: int = 12
    """Transformer blocks."""
    attention_heads: int = 6
    """Attention heads in each block."""
    mlp_ratio: int = 4
    """The hidden channels of each MLP, relative to width."""
    patch_size: int = 14
    """The side of a patch, in pixels."""
    patch_padding: int = 0
    """Zero padding of the patch embedding, which shifts the patches up and left. ViTPose has 2."""
    position_grid: tuple[int, int] = (37, 37)
    """The rows and columns of the position embedding. It is interpolated to any other input."""
    class_token: bool = True
    """Add a class token."""
    register_tokens: int = 0
    """Register tokens. With any, positions are interpolated with antialiasing, as in DINOv2."""
    layer_scale: bool = True
    """Multiply each residual branch by a learned scale per channel (LayerScale)."""
    drop_path: float = 0.0
    """Stochastic depth: the last block's probability of dropping a branch. The first's is 0."""
    frozen_blocks: int = 0
    """The number of first blocks that training leaves unchanged, along with the embeddings. They
    need no backward pass, which saves two thirds of their time."""
    norm_epsilon: float = 1e-6
    """The epsilon of every LayerNorm."""

    def __post_init__(self) -> None:
        for name in ("width", "depth", "attention_heads", "mlp_ratio", "patch_size"):
            check_range(f"network.{name}", getattr(self, name), 1)
        check_input(
            self.width % self.attention_heads == 0,
            f"network.width must be a multiple of network.attention_heads={self.attention_heads}, "
            f"got {self.width}",
        )
        check_range("network.patch_padding", self.patch_padding, 0, (self.patch_size - 1) // 2)
        for size in self.position_grid:
            check_range("network.position_grid", size, 1)
        check_range("network.register_tokens", self.register_tokens, 0)
        check_range("network.drop_path", self.drop_path, 0, 0.9)
        check_range("network.frozen_blocks", self.frozen_blocks, 0, self.depth)
        check_positive("network.norm_epsilon", self.norm_epsilon)

    @property
    def feature_info(self) -> tuple[FeatureInfo, ...]:
        return (FeatureInfo(self.width, self.patch_size),)

    def build_module(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        from crnet_jax.backbones.vit_module import ViT

        return ViT(**asdict(self), antialias=self._antialiases_positions, remat=remat)

    def get_learning_rate_scale(self, path: str) -> float:
        trained_block_count = self.depth - self.frozen_blocks
        is_frozen = self.frozen_blocks and self.count_later_layers(path) > trained_block_count
        return 0.0 if is_frozen else 1.0

    def count_later_layers(self, path: str) -> int:
        """As in the base class. The final LayerNorm belongs to the head, as in ViTPose."""
        if block := re.match(r"block(\d+)/", path):
            return self.depth - int(block[1])
        return 0 if path.startswith("norm/") else self.depth + 1

    def to_torch_key(self, path: str) -> str:
        return apply_rules(path, _TORCH_KEY_RULES)

    def adapt_torch_tensors(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        from crnet_jax.backbones.vit_checkpoints import adapt_vit_tensors

        return adapt_vit_tensors(
            tensors, self.position_grid, self.class_token, self._antialiases_positions
        )

    def get_transformers_settings(self) -> dict[str, Any]:
        return {"num_attention_heads": self.attention_heads, "hidden_act": "gelu"}

    def get_imagenet_source(self) -> str:
        """Return DINOv2 for its architectures, and otherwise MAE."""
        size = _SIZE_NAMES.get((self.width, self.depth, self.attention_heads))
        if size and self.layer_scale and self.patch_size == 14:
            return f"facebook/dinov2-{'with-registers-' if self.register_tokens else ''}{size}"
        if size in ("base", "large") and not self.layer_scale and self.patch_size == 16:
            return f"facebook/vit-mae-{size}"
        raise InputError(
            f"there are no default pretrained weights for a ViT with {self.get_weight_signature()};"
            " pass a checkpoint to --init, or use --init none to start from random weights"
        )

    def get_weight_signature(self) -> dict[str, Any]:
        names = "width", "depth", "attention_heads", "patch_size", "patch_padding", "layer_scale"
        return {name: getattr(self, name) for name in names}

    @property
    def _antialiases_positions(self) -> bool:
        return self.register_tokens > 0


def create_vitpose_backbone(width: int, depth: int, attention_heads: int) -> ViTConfig:
    """Return ViTPose's ViT for 256x192 crops."""
    return ViTConfig(
        width,
        depth,
        attention_heads,
        patch_size=16,
        patch_padding=2,
        position_grid=(16, 12),
        class_token=False,
        layer_scale=False,
    )
