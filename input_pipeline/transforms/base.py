"""The order of training samples, and the replacement of unreadable images."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import grain
import numpy as np

from crnet_jax.errors import InputError
from crnet_jax.methods.base import PoseMethod
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.training.sample import Sample

_MAX_ATTEMPTS = 100  # for one sample; more failures indicate a problem with the disk


class SampleResult(NamedTuple):
    """A sample, and the errors that occurred while it was created."""

    sample: Sample
    failures: str
    """One line for each unreadable image that was replaced by a random one."""


@dataclass(frozen=True)
class SampleTransform(ABC):
    """Reads and augments an image, and encodes its targets with `method`."""

    images: Sequence[AnnotatedImage]
    """One for each sample of an epoch."""
    method: PoseMethod
    augmentation: Any
    target_config: Any

    def __call__(self, index: int, rng: np.random.Generator) -> SampleResult:
        """Return the sample of `images[index]`, or of a random image if that one is unreadable."""
        failures: list[str] = []
        while len(failures) < _MAX_ATTEMPTS:
            image = self.images[index]
            try:
                return SampleResult(self._create_sample(image, rng), "\n".join(failures))
            except InputError as error:
                failures.append(str(error))
                index = int(rng.integers(len(self.images)))
        raise InputError(f"{_MAX_ATTEMPTS} images in a row cannot be read, such as {failures[0]}")

    def create_stream(self, seed: int) -> grain.MapDataset:
        """Return an infinite dataset of `SampleResult`, shuffled and augmented anew each epoch."""
        indices = grain.MapDataset.range(len(self.images))
        return indices.seed(seed).shuffle().repeat().random_map(self)

    @abstractmethod
    def _create_sample(self, image: AnnotatedImage, rng: np.random.Generator) -> Sample: ...
