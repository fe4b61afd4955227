"""Training samples of whole images, and of crops around single instances."""

from typing import Any

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.io.images import warp_image, warp_region
from crnet_jax.log import logger
from crnet_jax.methods.base import PoseMethod
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.training.sample import Sample
from input_pipeline.dataset import Dataset, read_pixels
from input_pipeline.transforms.augmentation import sample_crop_transform, sample_image_transform
from input_pipeline.transforms.base import SampleTransform
from input_pipeline.transforms.masks import create_loss_mask


class BottomUpTransform(SampleTransform):
    """Samples with all instances of an image. Each of its `images` has at most one group."""

    def _create_sample(self, image: AnnotatedImage, rng: np.random.Generator) -> Sample:
        config = self.method.config
        input_size = config.preprocessing.input_size
        shape = (self.augmentation.crop_size or input_size,) * 2
        pixels = read_pixels(image)
        image_shape = pixels.shape[0], pixels.shape[1]
        transform = sample_image_transform(
            rng,
            image_shape,
            input_size,
            self.augmentation,
            config.skeleton.mirror,
            next(iter(image.groups), None),
            image.labelled_keypoints,
        )
        keypoints = transform.transform_keypoints(image.labelled_keypoints)
        loss_mask = create_loss_mask(image.unlabelled_regions, image_shape, transform.matrix, shape)
        targets = self.method.encode_targets(keypoints, shape, loss_mask, self.target_config)
        return Sample(warp_image(pixels, transform.matrix, shape), targets)


class TopDownTransform(SampleTransform):
    """Samples with one instance. Its `images` come from `split_instances`."""

    def _create_sample(self, image: AnnotatedImage, rng: np.random.Generator) -> Sample:
        config = self.method.config
        shape = config.preprocessing.input_shape
        transform = sample_crop_transform(
            rng, image.corners[0], image.keypoints[0], config, self.augmentation
        )
        keypoints = transform.transform_keypoints(image.keypoints)
        targets = self.method.encode_targets(keypoints, shape, None, self.target_config)
        crop = warp_region(read_pixels(image), transform.matrix, shape, not config.uses_udp)
        return Sample(crop, targets)


def create_transform(
    dataset: Dataset, method: PoseMethod, augmentation: Any, target_config: Any
) -> SampleTransform:
    """Return the sample transform of `dataset`, with a recipe's `augmentation` and `targets`."""
    if method.requires_boxes:
        return TopDownTransform(split_instances(dataset), method, augmentation, target_config)
    return BottomUpTransform(dataset.list_training_samples(), method, augmentation, target_config)


def split_instances(dataset: Dataset) -> list[AnnotatedImage]:
    """Return each image once for each of its labelled instances, with only that instance.

    An instance whose box is a point has no scale, and is left out.

    Raises:
        InputError: if no instance remains.
    """
    instances = []
    for image in dataset.images:
        has_extent = image.boxes[:, 2:].max(axis=1) > 0
        for index in np.flatnonzero(image.is_labelled_instance & has_extent):
            instances.append(image.select_instance(int(index)))
    check_input(
        instances, f"{dataset.source}: a top-down model needs boxes, and every box is a point"
    )
    if point_count := dataset.instance_count - len(instances):
        logger.warning(
            f"{point_count} instances of {dataset.source} are points, and are not trained on"
        )
    return instances
