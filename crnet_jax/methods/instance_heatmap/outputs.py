"""The head's outputs, and the heatmaps of an instance that they define.

The instances are known only to the loss or the decoder, so the head returns the inputs and the
weights of its per-instance layers. In a batch, every array has a leading axis. Methods apply to one
image, under `jax.vmap`. Maps are channels-first, so that element-wise operations run along rows.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

MASK_KERNEL_SIZE = 5

_OFFSET_SCALE = 32  # in cells, for the mask's coordinates
_PRIOR_OFFSET_SCALE = 8  # in cells, for the regressed positions
_PRIOR_INITIAL_WIDTH = 4  # in cells
_MAX_LOG_WIDTH = 5
_MIN_REWARDED_WIDTH = 2  # in cells


class InstanceHeatmaps(Protocol):
    """What the decoder reads of one image. H and W are in stride-4 cells."""

    def get_center_heatmap(self) -> jax.Array:
        """Return the (H, W) scores of instance centers."""

    def predict_instance(self, cell: jax.Array) -> jax.Array:
        """Return the (K, H, W) heatmaps of the instance whose center is `cell`, (2,) x and y."""


class Linear(NamedTuple):
    """The weights of a layer."""

    kernel: jax.Array  # (..., inputs, outputs)
    bias: jax.Array  # (outputs,)

    def apply(self, x: jax.Array) -> jax.Array:
        """Map `x` (inputs, ...) to (outputs, ...), as a dense layer or a 1x1 convolution."""
        kernel = self.kernel.reshape(self.kernel.shape[-2:])
        y = jnp.matmul(kernel.T, x.reshape(len(x), -1), precision="highest") + self.bias[:, None]
        return y.reshape(-1, *x.shape[1:])


class KeypointPrior(NamedTuple):
    """Favors the detected keypoints near the positions that an instance's descriptor regresses."""

    whole_image_logits: jax.Array  # (K, H, W)
    position: Linear  # C -> 3K: each keypoint's x offset, y offset and log width
    gain: jax.Array  # (K,)

    def compute_logits(
        self, descriptor: jax.Array, x_offsets: jax.Array, y_offsets: jax.Array
    ) -> jax.Array:
        """Return (K, H, W), for the offsets (W,) and (H, 1) of the cells from the center."""
        x, y, widths = (value[:, None, None] for value in self._regress_positions(descriptor))
        x_penalty = _compute_pseudo_huber((x_offsets - x) / widths)
        y_penalty = _compute_pseudo_huber((y_offsets - y) / widths)
        return self.gain[:, None, None] * (self.whole_image_logits - x_penalty - y_penalty)

    def compute_position_losses(self, descriptor: jax.Array, offsets: jax.Array) -> jax.Array:
        """Return (K,): the negative log-likelihood of the keypoints' `offsets` (K, 2) in cells.

        A width below `_MIN_REWARDED_WIDTH` gains nothing, because it would shift the peaks.
        """
        x, y, widths = self._regress_positions(descriptor)
        errors = (offsets - jnp.stack([x, y], axis=-1)) / widths[:, None]
        log_normalizers = 2 * jnp.log(jnp.maximum(widths / _MIN_REWARDED_WIDTH, 1))
        return _compute_pseudo_huber(errors).sum(axis=-1) + log_normalizers

    def _regress_positions(self, descriptor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return each keypoint's x offset, y offset and width, each (K,) in cells."""
        x, y, log_width = self.position.apply(descriptor).reshape(3, -1)
        widths = _PRIOR_INITIAL_WIDTH * jnp.exp(log_width.clip(-_MAX_LOG_WIDTH, _MAX_LOG_WIDTH))
        return _PRIOR_OFFSET_SCALE * x, _PRIOR_OFFSET_SCALE * y, widths


class InstanceHead(NamedTuple):
    """CID's global feature decoupling (Wang and Zhang, 2022), and an optional keypoint prior."""

    features: jax.Array  # (D, H, W)
    channel_query: Linear  # C -> D
    spatial_query: Linear  # C -> D
    mask: Linear  # a 5x5 convolution, 3 -> 1
    fuse: Linear  # 2D -> D
    output: Linear  # D -> K
    prior: KeypointPrior | None = None

    def compute_logits(self, descriptor: jax.Array, cell: jax.Array) -> jax.Array:
        """Return the logits (K, H, W) of the instance with `descriptor` (C,) at `cell` (2,)."""
        _, height, width = self.features.shape
        x_offsets = jnp.arange(width, dtype=jnp.float32) - cell[0]
        y_offsets = jnp.arange(height, dtype=jnp.float32)[:, None] - cell[1]

        channel_gate = self.channel_query.apply(descriptor)[:, None, None]
        similarity = (self.spatial_query.apply(descriptor)[:, None, None] * self.features).sum(0)
        coordinates = (-(offsets + 0.5) / _OFFSET_SCALE for offsets in (x_offsets, y_offsets))
        mask_inputs = jnp.stack(jnp.broadcast_arrays(similarity, *coordinates))
        spatial_gate = jax.nn.sigmoid(_convolve_to_one_channel(mask_inputs, self.mask))
        gated = jnp.concatenate([self.features * channel_gate, self.features * spatial_gate])
        logits = self.output.apply(jax.nn.relu(self.fuse.apply(gated)))
        if self.prior is None:
            return logits
        return logits + self.prior.compute_logits(descriptor, x_offsets, y_offsets)


class InstanceHeatmapOutputs(NamedTuple):
    """The outputs of the head, for K keypoints."""

    logits: jax.Array  # (H, W, K + 1): the keypoints of all instances, then their centers
    descriptors: jax.Array  # (H, W, C)
    instance_head: InstanceHead

    @property
    def heatmaps(self) -> tuple[jax.Array]:
        """The scores of `logits`."""
        return (jax.nn.sigmoid(self.logits),)

    def get_center_heatmap(self) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        return jax.nn.sigmoid(self.logits[..., -1])

    def get_descriptors(self, cells: jax.Array | np.ndarray) -> jax.Array:
        """Return the float32 descriptors (..., C) at `cells` (..., 2)."""
        return self.descriptors[cells[..., 1], cells[..., 0]].astype(jnp.float32)

    def predict_instance(self, cell: jax.Array) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        return jax.nn.sigmoid(self.instance_head.compute_logits(self.get_descriptors(cell), cell))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FlipTestOutputs:
    """The `InstanceHeatmaps` that average an image's outputs with those of the flipped image."""

    original: InstanceHeatmapOutputs
    flipped: InstanceHeatmapOutputs
    mirror: tuple[int, ...] = field(metadata={"static": True})
    """The skeleton's left-right permutation."""
    flip_features: bool = field(metadata={"static": True})
    """As in the decoder's config."""

    def get_center_heatmap(self) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        return (self.original.get_center_heatmap() + self.flipped.get_center_heatmap()[:, ::-1]) / 2

    def predict_instance(self, cell: jax.Array) -> jax.Array:
        """As in `InstanceHeatmaps`."""
        flipped_cell = jnp.stack([self.flipped.logits.shape[1] - 1 - cell[0], cell[1]])
        if self.flip_features:
            head = self.flipped.instance_head
            head = head._replace(features=head.features[..., ::-1])
            descriptor = self.flipped.get_descriptors(flipped_cell)
            unflipped = jax.nn.sigmoid(head.compute_logits(descriptor, cell))
        else:
            unflipped = self.flipped.predict_instance(flipped_cell)[..., ::-1]
        return (self.original.predict_instance(cell) + unflipped[jnp.array(self.mirror)]) / 2


def _compute_pseudo_huber(x: jax.Array) -> jax.Array:
    """Return a penalty that is quadratic near 0 and linear beyond 1, so its gradient is bounded."""
    return jnp.sqrt(1 + jnp.square(x)) - 1


def _convolve_to_one_channel(x: jax.Array, layer: Linear) -> jax.Array:
    """Apply the zero-padded convolution `layer` to `x` (C, H, W), and return (H, W).

    It is a matrix product and a sum of shifted maps, because inside a loop XLA computes the
    gradients of a convolution with a naive CPU kernel.
    """
    channel_count, height, width = x.shape
    size, radius = MASK_KERNEL_SIZE, MASK_KERNEL_SIZE // 2
    padded = jnp.pad(x, [(0, 0), (radius, radius), (radius, radius)])
    kernel = layer.kernel.reshape(size, size, channel_count)
    taps = jnp.tensordot(kernel, padded, axes=1, precision="highest")
    rows = functools.reduce(jnp.add, (taps[tap, :, tap : tap + height] for tap in range(size)))
    return sum((rows[tap, :, tap : tap + width] for tap in range(size)), layer.bias)
