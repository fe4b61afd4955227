"""Benchmarks the time and memory to load an annotation file like COCO train2017's."""

import json
import multiprocessing
import resource
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import TextIO

import numpy as np
import psutil

from benchmarks.timing import BenchmarkResult
from crnet_jax.io.images import write_image
from crnet_jax.structures.known_skeletons import COCO

_COCO_IMAGE_COUNT = 118_000
_COCO_INSTANCE_COUNT = 260_000
_LABELLED_INSTANCE_FRACTION = 0.57  # the other instances have only a segmentation, as in COCO
_LABELLED_KEYPOINT_FRACTION = 0.66
_POLYGON_VERTEX_COUNT = 38
_IMAGE_FILE_COUNT = 64  # the image records share these files

_BATCH_SIZE = 12
_BATCH_COUNT = 100
_WORKER_COUNT = 2


def benchmark_annotations(coco_multiples: Sequence[float]) -> Iterator[BenchmarkResult]:
    """Yield the load time of a synthetic file at each size, given as a multiple of COCO's."""
    for coco_multiple in coco_multiples:
        # Each size gets a new process, so that the peak memory is measured separately.
        executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as directory, executor:
            path = write_annotations(Path(directory), coco_multiple)
            yield executor.submit(_measure_loading, path).result()


def write_annotations(directory: Path, coco_multiple: float) -> Path:
    """Write images and an annotation file of `coco_multiple` times COCO's size; return its path."""
    rng = np.random.default_rng(0)
    image_count = round(_COCO_IMAGE_COUNT * coco_multiple)
    instance_count = round(_COCO_INSTANCE_COUNT * coco_multiple)
    for index in range(_IMAGE_FILE_COUNT):
        write_image(directory / f"{index}.jpg", np.full((480, 640, 3), index, np.uint8))

    images = map(_create_image_record, range(image_count))
    annotations = (_generate_annotation(rng, index, image_count) for index in range(instance_count))
    categories = [{"id": 1, "keypoints": COCO.names}]
    path = directory / "labels.json"
    with path.open("w") as file:
        file.write(f'{{"categories": {json.dumps(categories)},"images":')
        _write_json_array(file, images)
        file.write(',"annotations":')
        _write_json_array(file, annotations)
        file.write("}")
    return path


def _create_image_record(image_id: int) -> dict[str, object]:
    return {
        "id": image_id,
        "file_name": f"{image_id % _IMAGE_FILE_COUNT}.jpg",
        "width": 640,
        "height": 480,
        # The parser skips these fields, which have the lengths of COCO's.
        "license": 1,
        "date_captured": "x" * 19,
        "a_url": "x" * 60,
        "url": "x" * 65,
    }


def _generate_annotation(
    rng: np.random.Generator, annotation_id: int, image_count: int
) -> dict[str, object]:
    keypoints = np.column_stack([rng.integers(0, 480, (len(COCO), 2)), np.full(len(COCO), 2)])
    is_labelled = rng.random(len(COCO)) < _LABELLED_KEYPOINT_FRACTION
    is_labelled &= rng.random() < _LABELLED_INSTANCE_FRACTION
    keypoints[~is_labelled] = 0
    polygon = (rng.uniform(0, 400, 2) + rng.uniform(0, 80, (_POLYGON_VERTEX_COUNT, 2))).round(2)
    return {
        "segmentation": [polygon.ravel().tolist()],
        "keypoints": keypoints.ravel().tolist(),
        "bbox": [*polygon.ravel()[:2].tolist(), 80.25, 80.25],
        "id": annotation_id,
        "image_id": int(rng.integers(image_count)),
        "category_id": 1,
        "area": 3000.12345,
        "iscrowd": 0,
        "num_keypoints": int(is_labelled.sum()),
    }


def _write_json_array(file: TextIO, records: Iterable[object]) -> None:
    """Write `records` one at a time, because the whole array may not fit in memory."""
    file.write("[")
    for index, record in enumerate(records):
        if index > 0:
            file.write(",")
        file.write(json.dumps(record, separators=(",", ":")))
    file.write("]")


def _measure_loading(path: Path) -> BenchmarkResult:
    from crnet_jax.methods.base import create_method
    from experiments.api import BottomUpRecipe
    from input_pipeline.formats.registry import open_dataset
    from input_pipeline.loader import load_batches
    from input_pipeline.transforms.samples import create_transform

    start_time = time.perf_counter()
    dataset = open_dataset(path, "train")
    open_seconds = time.perf_counter() - start_time
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # kB on Linux

    recipe = BottomUpRecipe()
    method = create_method(recipe.create_model_config(COCO))
    transform = create_transform(
        dataset.select_annotated(), method, recipe.augmentation, recipe.targets
    )
    seed = first_step = 0
    with closing(load_batches(transform, _BATCH_SIZE, seed, first_step, _WORKER_COUNT)) as batches:
        start_time = time.perf_counter()
        next(batches)
        first_batch_seconds = time.perf_counter() - start_time
        for _ in range(_BATCH_COUNT):
            next(batches)
        worker_bytes = max(child.memory_info().rss for child in psutil.Process().children())
    image_count = len(dataset.images)
    name = f"loading the annotations of {image_count} images, {path.stat().st_size / 1e6:.0f} MB"
    remark = (
        f"peak memory {peak_gigabytes:.1f} GB; first batch after {first_batch_seconds:.1f} s; "
        f"worker memory {worker_bytes / 1e6:.0f} MB"
    )
    return BenchmarkResult(name, open_seconds, image_count, remark=remark)
