"""The base class for pre- and postprocessing, which differ between whole images and crops."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from crnet_jax.config import ModelConfig
from crnet_jax.inference.batching import InferenceRequest, NetworkInput, compile_batch_function
from crnet_jax.methods.base import PoseMethod
from crnet_jax.models.interface import PoseArrays, Variables, normalize_images
from crnet_jax.models.network import PoseNetwork
from crnet_jax.structures.poses import Poses


@dataclass(frozen=True)
class InferencePipeline[Config: ModelConfig](ABC):
    """Converts an image to network inputs, and their decoded poses back to its coordinates."""

    method: PoseMethod[Config]
    dtype: DTypeLike

    @property
    def network(self) -> PoseNetwork:
        """The method's network, which computes in `dtype`."""
        return PoseNetwork(self.method, self.dtype)

    @abstractmethod
    def get_device_batch_size(self, has_accelerator: bool, streaming: bool) -> int:
        """Return the default inputs per device: for many images if `streaming`, else for one."""

    @abstractmethod
    def prepare_boxes(self, has_boxes: bool) -> None:
        """Check that `has_boxes` suits the method, and load any detector that it then needs."""

    @abstractmethod
    def create_request(
        self, image: np.ndarray, boxes: np.ndarray | None
    ) -> InferenceRequest[Poses]:
        """Return the network inputs of an RGB uint8 `image` (H, W, 3), with any `boxes` (N, 5)."""

    @abstractmethod
    def apply(self, variables: Variables, image: jax.Array, boxes: jax.Array | None) -> PoseArrays:
        """Implement `Estimator.apply`."""


def predict_batch(network: PoseNetwork, variables: Variables, batch: NetworkInput) -> PoseArrays:
    """Return the decoded poses of each input in `batch`, in that input's pixels."""
    images = normalize_images(batch.pixels, network.method.config.preprocessing)
    forward = functools.partial(network.apply, variables)
    return network.method.predict(forward, images, batch.content_size)


@functools.cache
def compile_predict_function(network: PoseNetwork, mesh: Mesh) -> jax.stages.Wrapped:
    """Return `predict_batch` of `network`, jitted, with each device on its own shard of the batch.

    With automatic partitioning, XLA would gather all heatmaps to find their peaks.
    """
    return compile_batch_function(functools.partial(predict_batch, network), mesh)
