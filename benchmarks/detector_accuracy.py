"""Compares the default detector's person AP (COCO box AP) in crnet-jax and in transformers."""

import argparse
import contextlib
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from crnet_jax import runtime
from crnet_jax.config import Precision
from crnet_jax.detection.backend import DetectorBackend
from crnet_jax.detection.loading import DEFAULT_DETECTOR, load_backend
from crnet_jax.detection.transformers_backend import TransformersBackend
from crnet_jax.errors import InputError
from crnet_jax.io.images import read_image
from crnet_jax.progress import track_progress
from crnet_jax.threads import map_in_threads

_MAX_AP_DIFFERENCE = 0.005


def detect_people(backend: DetectorBackend, image_paths: Sequence[Path]) -> list[np.ndarray]:
    """Return each image's person boxes (N, 5): left, top, right, bottom and score."""
    person_index = {name: index for index, name in backend.class_names.items()}["person"]
    requests = map_in_threads(lambda path: backend.create_request(read_image(path)), image_paths)
    results = backend.run_requests(enumerate(requests), max_batch_size=len(image_paths))
    return [
        np.column_stack([boxes, scores])[class_indices == person_index]
        for _, (boxes, scores, class_indices) in track_progress(results, "image", len(image_paths))
    ]


def compute_person_ap(ground_truth: Any, boxes_by_image: Iterable[np.ndarray]) -> float:
    """Return the box AP of `detect_people`'s results for the images of a pycocotools dataset."""
    (category_id,) = ground_truth.getCatIds(["person"])
    results = []
    for image, boxes in zip(ground_truth.imgs.values(), boxes_by_image, strict=True):
        for *corners, score in boxes:
            left, top, right, bottom = np.clip(corners, 0, [image["width"], image["height"]] * 2)
            bbox = [left, top, right - left, bottom - top]
            results.append(
                {"image_id": image["id"], "category_id": category_id, "bbox": bbox, "score": score}
            )
    if not results:  # pycocotools cannot load an empty list
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluation.params.catIds = [category_id]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return float(evaluation.stats[0])


def main() -> None:
    """Print both scores, and exit with status 1 if they differ by more than 0.005."""
    parser = argparse.ArgumentParser("python -m benchmarks.detector_accuracy", description=__doc__)
    parser.add_argument("annotations", type=Path, help="a COCO annotation file")
    parser.add_argument("images", type=Path, help="the directory of its images")
    parser.add_argument(
        "--precision", choices=get_args(Precision), default="auto", help="the dtype of crnet-jax"
    )
    args = parser.parse_args()
    if not args.annotations.is_file():
        parser.error(f"{args.annotations}: no such annotation file")
    runtime.enable_compilation_cache()
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO(args.annotations)
    image_paths = [args.images / image["file_name"] for image in ground_truth.imgs.values()]
    scores = []
    try:
        backends: dict[str, DetectorBackend] = {
            "crnet-jax": load_backend(DEFAULT_DETECTOR, runtime.get_compute_dtype(args.precision)),
            "transformers": TransformersBackend(DEFAULT_DETECTOR),
        }
        for name, backend in backends.items():
            scores.append(compute_person_ap(ground_truth, detect_people(backend, image_paths)))
            print(f"{name}: person AP {scores[-1]:.4f} on {len(image_paths)} images", flush=True)
    except (InputError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")
    if (difference := abs(scores[0] - scores[1])) > _MAX_AP_DIFFERENCE:
        parser.exit(1, f"error: the AP differs by {difference:.4f}, over {_MAX_AP_DIFFERENCE}\n")


if __name__ == "__main__":
    main()
