"""The config of ResNet (He et al., 2016), with PyConv and CLGS's GC blocks as options."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from crnet_jax.backbones.base import Backbone, ChannelOrder, FeatureInfo
from crnet_jax.backbones.torch_keys import RewriteRules, convert_path
from crnet_jax.checks import check_range
from crnet_jax.errors import InputError, check_input

if TYPE_CHECKING:
    import flax.linen as nn
    from jax.typing import DTypeLike

_GC_BLOCKS = "GC blocks"
_PYCONV_URL = "https://drive.google.com/uc?export=download&id=14x0uss32ASXr4FJTE7pip004XZpwNrZe"

_TORCH_KEY_RULES: RewriteRules = {
    r"^stage(\d)_block": r"layer\1.",
    r"pooled_shortcut/conv": "downsample.1",
    r"pooled_shortcut/bn": "downsample.2",
    r"shortcut": "downsample",
    r"conv2/level(\d)": r"conv2.conv2_\1",
}


@dataclass(frozen=True)
class ResNetConfig(Backbone):
    """ResNet-50 by default, and CLGS's backbone with block=pyconv and global_context=multiply."""

    added_parts: ClassVar[Mapping[str, str]] = {_GC_BLOCKS: r"/global_context/"}
    input_kernel_pattern: ClassVar[str] = r"^conv1/conv/kernel"
    reference_channel_order: ClassVar[ChannelOrder] = "bgr"  # Simple Baseline reads with OpenCV

    block: Literal["basic", "bottleneck", "pyconv"] = "bottleneck"
    """basic: ResNet-18 and 34. bottleneck: ResNet-50 and 101. pyconv: PyConvHGResNet."""
    depths: tuple[int, int, int, int] = (3, 4, 6, 3)
    """Residual blocks in each stage."""
    width: int = 64
    """Channels of the stem. Those of every stage, and PyConv's groups, scale with it."""
    global_context: Literal["none", "multiply", "add"] = "none"
    """How a GC block modifies each residual branch: multiply as in CLGS, or add as in GCNet."""

    def __post_init__(self) -> None:
        check_range("network.width", self.width, 1)
        for depth in self.depths:
            check_range("network.depths", depth, 1)
        check_input(
            self.block != "pyconv" or self.width % 2 == 0,
            f"network.width must be even when network.block is pyconv, got {self.width}",
        )

    @property
    def feature_info(self) -> tuple[FeatureInfo, ...]:
        channels = self.width if self.block == "basic" else 4 * self.width
        return tuple(FeatureInfo(channels * 2**stage, 4 * 2**stage) for stage in range(4))

    def build_module(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        from crnet_jax.backbones.resnet_module import ResNet

        return ResNet(self.block, self.depths, self.width, self.global_context, remat)

    def count_later_layers(self, path: str) -> int:
        """As in the base class. The stem and each stage are one layer."""
        stage = re.match(r"stage(\d)", path)
        return len(self.depths) + 1 - (int(stage[1]) if stage else 0)

    def to_torch_key(self, path: str) -> str:
        return convert_path(path, _TORCH_KEY_RULES)

    def get_imagenet_source(self) -> str:
        architecture = self.without_added_parts()
        if architecture == ResNetConfig("pyconv"):
            raise InputError(
                "CLGS starts from the ImageNet PyConvHGResNet-50 of github.com/iduta/pyconv, which "
                f"cannot be downloaded automatically. Get it from {_PYCONV_URL} and pass "
                "--init FILE, or use --init none to start from random weights"
            )
        check_input(
            architecture in _IMAGENET_DEPTHS,
            f"there are no ImageNet weights for a ResNet with {self.get_weight_signature()}, only "
            f"for ResNet-{', '.join(map(str, _IMAGENET_DEPTHS.values()))}; "
            "use --init none to start from random weights",
        )
        return f"timm/resnet{_IMAGENET_DEPTHS[architecture]}.a1_in1k"

    def get_weight_signature(self) -> dict[str, Any]:
        return {"block": self.block, "depths": self.depths, "width": self.width}

    def without_added_parts(self) -> Self:
        return replace(self, global_context="none")

    def find_incompatible_parts(self, source: Self) -> set[str]:
        return set() if source.global_context == self.global_context else {_GC_BLOCKS}


_IMAGENET_DEPTHS = {
    ResNetConfig("basic", (2, 2, 2, 2)): 18,
    ResNetConfig("basic"): 34,
    ResNetConfig(): 50,
    ResNetConfig(depths=(3, 4, 23, 3)): 101,
    ResNetConfig(depths=(3, 8, 36, 3)): 152,
}
