"""The config of HRNet (Sun et al., 2019), with CRNet's pyramid stem and CFEM as options."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

from crnet_jax.backbones.base import Backbone, FeatureInfo
from crnet_jax.backbones.torch_keys import RewriteRules, convert_path
from crnet_jax.checks import check_range
from crnet_jax.errors import check_input

if TYPE_CHECKING:
    import flax.linen as nn
    import numpy as np
    from jax.typing import DTypeLike

_PYRAMID_STEM = "pyramid stem"
_CFEM_GATES = "CFEM's global paths and gates"
_OUTPUT_FUSION = "last fusion into the coarser branches"
# The last layer of each added path. At zero, the path adds nothing and every gate is 0.5.
_ZERO_INIT_PATTERNS = {
    _PYRAMID_STEM: r"pyramid\d/bn/",
    _CFEM_GATES: r"/(expand_bn|spatial_attention)/",
}

_IMAGENET_REPOSITORIES = {
    18: "timm/hrnet_w18.ms_aug_in1k",
    **{width: f"timm/hrnet_w{width}.ms_in1k" for width in (30, 32, 40, 44, 48, 64)},
}


def _convert_fuse_layer(match: re.Match[str]) -> str:
    """Return a fusion layer's key. Only downsampling has several, indexed convolutions."""
    source, target, index = match.groups()
    key = f"fuse_layers.{target}.{source}"
    return f"{key}.{index}" if source < target else key


_TORCH_KEY_RULES: RewriteRules = {
    r"^stem/": "",
    r"^stage(\d)_block": r"layer\1.",
    r"^transition0": "transition1.0",
    r"^transition(\d)/": r"transition\1.\1.0/",
    r"_module": ".",
    r"branch(\d)_block": r"branches.\1.",
    r"(?:output_)?fuse(\d)to(\d)/conv(\d)": _convert_fuse_layer,
    r"shortcut": "downsample",
}


@dataclass(frozen=True)
class HRNetConfig(Backbone):
    """CRNet's backbone by default, and plain HRNet without pyramid_stem and cfem."""

    added_parts: ClassVar[Mapping[str, str]] = {
        _PYRAMID_STEM: r"^stem/pyramid",
        _CFEM_GATES: r"/(context|channel_attention|spatial_attention)/",
        _OUTPUT_FUSION: r"/output_fuse",
    }
    input_kernel_pattern: ClassVar[str] = r"^stem/(conv1|pyramid\d)/conv/kernel"

    width: int = 32
    """Channels of the stride-4 branch; each coarser branch doubles them."""
    stem_width: int = 64
    """Channels of the stem, and inside the first stage's bottlenecks."""
    stage_modules: tuple[int, ...] = (1, 4, 3)
    """Modules in each multi-resolution stage; every stage adds a branch."""
    blocks: int = 4
    """Residual blocks in the first stage, and in each branch of each module."""
    pyramid_stem: bool = True
    """Also feed the stem the image at 1/2 and 1/4 size."""
    cfem: bool = True
    """Use context feature extraction modules as the blocks of the coarser branches."""
    cfem_bottleneck: bool = False
    """Make CFEM's local path a 4:1 bottleneck, for a much smaller model."""
    all_branches: bool = False
    """Output all branches, upsampled to stride 4 and concatenated, instead of only the finest."""

    def __post_init__(self) -> None:
        check_input(
            1 <= len(self.stage_modules) <= 3 and min(self.stage_modules) >= 1,
            "network.stage_modules must be 1 to 3 numbers of at least 1, "
            f"got {list(self.stage_modules)}",
        )
        for name in ("width", "stem_width", "blocks"):
            check_range(f"network.{name}", getattr(self, name), 1)

    @property
    def feature_info(self) -> tuple[FeatureInfo, ...]:
        branch_count = len(self.stage_modules) + 1 if self.all_branches else 1
        return (FeatureInfo(self.width * (2**branch_count - 1), stride=4),)

    @property
    def size_multiple(self) -> int:
        return 32  # the stride of the coarsest branch at full depth

    @property
    def blocks_per_branch(self) -> int:
        return self.blocks

    def build_module(self, dtype: DTypeLike, remat: bool) -> nn.Module:
        from crnet_jax.backbones.hrnet_module import HRNet

        return HRNet(
            self.width,
            self.stem_width,
            self.stage_modules,
            self.blocks,
            self.pyramid_stem,
            self.cfem,
            self.cfem_bottleneck,
            self.all_branches,
            remat,
        )

    def count_later_layers(self, path: str) -> int:
        """As in the base class. The stem is one layer, and so is each stage with its transition."""
        stage = 0
        if match := re.match(r"stage(\d)", path):
            stage = int(match[1])
        elif match := re.match(r"transition(\d)", path):
            stage = max(int(match[1]), 1) + 1
        return len(self.stage_modules) + 2 - stage

    def to_torch_key(self, path: str) -> str:
        return convert_path(path, _TORCH_KEY_RULES)

    def get_imagenet_source(self) -> str:
        signature = self.get_weight_signature()
        check_input(
            self.width in _IMAGENET_REPOSITORIES
            and signature == HRNetConfig(self.width).get_weight_signature(),
            f"there are no ImageNet weights for an HRNet with {signature}, only for the default "
            f"depth and the widths {', '.join(map(str, _IMAGENET_REPOSITORIES))}; "
            "use --init none to start from random weights",
        )
        return _IMAGENET_REPOSITORIES[self.width]

    def get_weight_signature(self) -> dict[str, Any]:
        return {
            "width": self.width,
            "stem_width": self.stem_width,
            "stage_modules": self.stage_modules,
            "blocks": self.blocks,
            "cfem_bottleneck": self.cfem and self.cfem_bottleneck,
        }

    def without_added_parts(self) -> Self:
        return replace(self, pyramid_stem=False, cfem=False, cfem_bottleneck=False)

    def infer_checkpoint_config(self, tensors: Mapping[str, np.ndarray]) -> Self:
        last_module = f"stage{len(self.stage_modules) + 1}_module{self.stage_modules[-1] - 1}"
        key = self.to_torch_key(f"{last_module}/output_fuse0to1/conv0/conv/kernel")
        return replace(
            self.without_added_parts(), all_branches=self.all_branches and key in tensors
        )

    def initialize_added_parts(
        self, variables: Mapping[str, np.ndarray], part_names: Collection[str]
    ) -> dict[str, np.ndarray]:
        import numpy as np

        changes = {}
        zero_init_parts = _ZERO_INIT_PATTERNS.keys() & part_names
        for path, value in variables.items():
            if any(re.search(_ZERO_INIT_PATTERNS[name], path) for name in zero_init_parts):
                changes[path] = np.zeros_like(value)
            block = path.removesuffix("/spatial_attention/kernel")
            if block != path and _CFEM_GATES in part_names:
                # Doubling the last BN of the local path compensates for the gate of 0.5.
                for bn_path in (f"{block}/conv2/bn/scale", f"{block}/conv2/bn/bias"):
                    changes[bn_path] = 2 * variables[bn_path]
        return changes

    def find_unused_fields(self) -> dict[str, str]:
        return {} if self.cfem else {"cfem_bottleneck": "network.cfem is off"}
