"""Flax initializers that can also run in NumPy, because `jit(init)` of HRNet compiles for 35 s.

Each is a regular Flax initializer. Inside `record_initializers(True)`, it boxes its result together
with itself, so that `initialize_variables` can read it from an abstract evaluation of `init`.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

ArrayShape = tuple[int, ...]
NormalSampler = Callable[[ArrayShape], Any]
"""Returns standard normal values of a shape, as a NumPy or JAX array."""

record_initializers = jax.make_user_context(False)  # its value is part of the `jit` cache key

_HEAD_STD = 1e-3  # heatmaps start near 0, which is the target value of almost every cell
_TAG_GAIN = 0.3  # with a gain of 1, the tag loss slows the early training of the heatmaps


@dataclass(frozen=True)
class HostInitializer:
    """A Flax initializer whose functions accept both NumPy and JAX arrays."""

    sample: Callable[[NormalSampler, ArrayShape], Any]
    """Returns an initial value of a shape."""
    postprocess: Callable[[NormalSampler, Any], Any] = lambda _, value: value
    """Transforms the result of `sample`. In NumPy it runs after `sample` of all variables, so that
    its random draws do not change their values."""

    def __call__(self, key: jax.Array, shape: Any, dtype: Any = jnp.float32, *_: Any) -> Any:
        keys = (jax.random.fold_in(key, index) for index in itertools.count())

        def sample_normal(sample_shape: ArrayShape) -> jax.Array:
            return jax.random.normal(next(keys), sample_shape)

        value = self.postprocess(sample_normal, self.sample(sample_normal, tuple(shape)))
        array = jnp.asarray(value, dtype)
        return InitializerBox(array, self) if record_initializers.value else array


@struct.dataclass
class InitializerBox(nn.meta.AxisMetadata):
    """The initial value of a variable, boxed with its initializer. Flax unboxes it on access."""

    value: jax.Array
    initializer: HostInitializer = struct.field(pytree_node=False)
    is_stacked: bool = struct.field(pytree_node=False, default=False)
    """Whether `nn.scan` or `nn.vmap` added an axis, which `initializer` would count as fan-in."""

    def unbox(self) -> jax.Array:
        return self.value

    def replace_boxed(self, val: Any) -> Self:
        return replace(self, value=val)

    def add_axis(self, index: int, params: Any) -> Self:
        return replace(self, is_stacked=True)

    def remove_axis(self, index: int, params: Any) -> Self:
        return self


def create_constant(value: float) -> HostInitializer:
    """Return an initializer that fills a variable with `value`."""
    return HostInitializer(lambda _, shape: np.full(shape, value))


ZEROS = create_constant(0.0)
ONES = create_constant(1.0)
KERNEL = HostInitializer(
    lambda sample_normal, shape: (3 * math.prod(shape[:-1])) ** -0.5 * sample_normal(shape)
)
"""Normal, with PyTorch's default variance of 1 / (3 fan_in). Before batch normalization, a smaller
kernel has a higher effective learning rate."""
TRANSFORMER_NORMAL = HostInitializer(lambda sample_normal, shape: 0.02 * sample_normal(shape))
"""For the kernels and embeddings of a transformer."""


def create_head_initializer(tag_count: int) -> HostInitializer:
    """Return the initializer of an output kernel (1, 1, C, heatmap_count + `tag_count`).

    The push loss has a zero gradient where all tags are equal, so training can stall there. All tag
    channels therefore start as the same random projection, which separates instances from step 0.
    """

    def set_tag_projection(sample_normal: NormalSampler, kernel: Any) -> Any:
        *_, input_channels, output_channels = kernel.shape
        is_tag = np.arange(output_channels) >= output_channels - tag_count
        projection = _TAG_GAIN / math.sqrt(input_channels) * sample_normal((input_channels, 1))
        return kernel * ~is_tag + projection * is_tag  # `np.where` does not accept JAX tracers

    initializer = HostInitializer(lambda sample_normal, shape: _HEAD_STD * sample_normal(shape))
    return replace(initializer, postprocess=set_tag_projection) if tag_count else initializer
