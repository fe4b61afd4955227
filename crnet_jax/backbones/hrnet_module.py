"""HRNet's Flax modules."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from crnet_jax.layers.cfem import CFEM
from crnet_jax.layers.convolution import ConvBN
from crnet_jax.layers.residual import BasicBlock, Bottleneck, apply_output_relu, jit_block


class Stem(nn.Module):
    """Two strided convolutions: (N, H, W, 3) -> (N, H/4, W/4, features)."""

    features: int
    pyramid: bool

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> jax.Array:
        x = images
        for level in (1, 2):
            x = ConvBN(self.features, stride=2, name=f"conv{level}")(x, train)
            if self.pyramid:
                images = nn.avg_pool(images, (2, 2), (2, 2)).astype(x.dtype)
                x += ConvBN(self.features, name=f"pyramid{level}")(images, train)
            x = nn.relu(x)
        return x


class Resample(nn.Module):
    """Converts a branch to `features` channels, at 2^`level_offset` times its stride."""

    features: int
    level_offset: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        if self.level_offset < 0:
            x = ConvBN(self.features, kernel_size=1, name="conv0")(x, train)
            factor = 2**-self.level_offset
            return x.repeat(factor, axis=1).repeat(factor, axis=2)
        for index in range(self.level_offset - 1):
            x = nn.relu(ConvBN(x.shape[-1], stride=2, name=f"conv{index}")(x, train))
        return ConvBN(self.features, stride=2, name=f"conv{self.level_offset - 1}")(x, train)


class MultiResolutionModule(nn.Module):
    """Residual blocks on each branch, then fusion into the `output_count` finest branches."""

    block_count: int
    cfem: bool
    cfem_bottleneck: bool
    output_count: int
    is_last: bool = False

    @nn.compact
    def __call__(self, branches: list[jax.Array], train: bool) -> list[jax.Array]:
        branches = [self._apply_blocks(x, level, train) for level, x in enumerate(branches)]
        fused = []
        for target, total in enumerate(branches[: self.output_count]):
            for source, x in enumerate(branches):
                if source != target:
                    # A network that outputs only the finest branch has no `output_fuse` layers.
                    prefix = "output_" if self.is_last and target > 0 else ""
                    name = f"{prefix}fuse{source}to{target}"
                    resample = jit_block(Resample)(total.shape[-1], target - source, name=name)
                    total += resample(x, train)
            fused.append(apply_output_relu(total))
        return fused

    @nn.nowrap
    def _apply_blocks(self, x: jax.Array, level: int, train: bool) -> jax.Array:
        for index in range(self.block_count):
            name = f"branch{level}_block{index}"
            if self.cfem and level > 0:
                x = jit_block(CFEM)(self.cfem_bottleneck, name=name)(x, train)
            else:
                x = jit_block(BasicBlock)(name=name)(x, train)
        return x


class HRNet(nn.Module):
    """Images (N, H, W, 3) -> [features (N, H/4, W/4, C)]. See `HRNetConfig` for the fields."""

    width: int
    stem_width: int
    stage_modules: tuple[int, ...]
    blocks: int
    pyramid_stem: bool
    cfem: bool
    cfem_bottleneck: bool
    all_branches: bool = False
    remat: bool = False

    @nn.compact
    def __call__(self, images: jax.Array, train: bool) -> list[jax.Array]:
        stem = jit_block(Stem, self.remat)(self.stem_width, self.pyramid_stem, name="stem")
        x = stem(images, train)
        for index in range(self.blocks):
            x = jit_block(Bottleneck, self.remat)(
                self.stem_width, 4 * self.stem_width, name=f"stage1_block{index}"
            )(x, train)

        branches = [nn.relu(ConvBN(self.width, name="transition0")(x, train))]
        for level, module_count in enumerate(self.stage_modules, start=1):
            transition = ConvBN(self.width * 2**level, stride=2, name=f"transition{level}")
            branches.append(nn.relu(transition(x, train)))
            for index in range(module_count):
                is_last = level == len(self.stage_modules) and index == module_count - 1
                branches = jit_block(MultiResolutionModule, self.remat)(
                    self.blocks,
                    self.cfem,
                    self.cfem_bottleneck,
                    output_count=1 if is_last and not self.all_branches else len(branches),
                    is_last=is_last,
                    name=f"stage{level + 1}_module{index}",
                )(branches, train)
            x = branches[-1]
        shape = branches[0].shape[:3]
        upsampled = [jax.image.resize(x, (*shape, x.shape[-1]), "linear") for x in branches]
        return [jnp.concatenate(upsampled, axis=-1)]
