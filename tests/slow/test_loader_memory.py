from contextlib import closing
from dataclasses import replace

import psutil

from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingTargetConfig
from crnet_jax.methods.base import create_method
from input_pipeline.loader import load_batches
from input_pipeline.transforms.config import BottomUpAugmentationConfig
from input_pipeline.transforms.samples import create_transform
from tests.helpers.support import create_tiny_config, read_coco, write_dataset


def test_memory_is_bounded_with_half_a_million_annotations(tmp_path):
    dataset = read_coco(write_dataset(tmp_path))
    method = create_method(create_tiny_config(dataset.skeleton))
    transform = create_transform(
        dataset, method, BottomUpAugmentationConfig(), AssociativeEmbeddingTargetConfig()
    )
    image = transform.images[0]
    keypoints = image.keypoints.repeat(5, axis=0)
    is_crowd = image.is_crowd.repeat(5)
    images = [replace(image, keypoints=keypoints.copy(), is_crowd=is_crowd) for _ in range(50_000)]

    def measure_megabytes_after(batch_count, stream):
        for _ in range(batch_count):
            next(stream)
        processes = [psutil.Process(), *psutil.Process().children()]
        return sum(process.memory_info().rss for process in processes) / 1e6

    large_transform = replace(transform, images=images)
    with closing(load_batches(large_transform, 16, seed=0, worker_count=2)) as stream:
        baseline = measure_megabytes_after(50, stream)
        assert measure_megabytes_after(400, stream) - baseline < 30  # 400 batches are about 200 MB
