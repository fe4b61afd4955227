"""The base class of evaluators."""

import functools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from crnet_jax.evaluation import DEFAULT_SCORE_CUTOFF, PrecisionCurves, Scores
from crnet_jax.evaluation.pixel_error import KeypointErrors
from crnet_jax.io import files, outputs
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.structures.poses import Poses
from input_pipeline.dataset import Dataset
from input_pipeline.evaluators.eval_samples import EvalSample
from input_pipeline.formats import coco_results

HOLDOUT_FRACTION = 0.1
MAX_HOLDOUT_SIZE = 1000


class Evaluator(ABC):
    """An evaluation protocol on one dataset: its samples, its results format and its scores.

    A subclass must implement only `compute_scores`. By default, each whole image is a sample and
    the results are a COCO results list. A dataset selects the subclass by its `protocol`:

        @EVALUATORS.register("count")
        class CountEvaluator(Evaluator):
            def compute_scores(self, results):
                is_correct = [
                    len(poses) == len(sample.instance_indices)
                    for sample, poses in zip(self.samples, self.get_poses(results))
                ]
                return {"count_accuracy": sum(is_correct) / len(is_correct)}

        evaluator = create_evaluator(dataclasses.replace(dataset, protocol="count"))

    Args:
        dataset: the split to evaluate on. It needs labels only for the scores.
    """

    uses_sigmas: ClassVar[bool] = False
    """Whether the scores depend on the skeleton's OKS sigmas."""
    allows_shared_images: ClassVar[bool] = False
    """Whether an image may be in both splits, because the protocol splits by instance."""
    score_cutoff: float = DEFAULT_SCORE_CUTOFF
    """The minimum score of a keypoint in the errors above the cutoff."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    @functools.cached_property
    def samples(self) -> list[EvalSample]:
        """The inputs to predict on, in the order of the results file."""
        return [EvalSample(image, None) for image in self.dataset.images]

    # Scores

    @abstractmethod
    def compute_scores(self, results: list[Any]) -> Scores:
        """Return the scores of `results` by name.

        The first is the primary metric, which training maximizes to select the best model.

        Raises:
            InputError: if the dataset has no labelled keypoints.
        """

    def compute_scores_and_curves(self, results: list[Any]) -> tuple[Scores, PrecisionCurves]:
        """Return the result of `compute_scores`, and any precision-recall curves."""
        return self.compute_scores(results), {}

    def compute_details(self, results: list[Any]) -> dict[str, Any]:
        """Return the protocol's settings and secondary results, by their `--json` keys."""
        return {}

    def measure_errors(self, results: list[Any]) -> KeypointErrors | None:
        """Return the pixel errors of `results`, or None if the protocol has none."""
        return None

    # Results format. A subclass with another format overrides this whole section.

    def create_results(self, poses: Sequence[Poses], category_id: int) -> list[Any]:
        """Convert predictions to the protocol's results format.

        Args:
            poses: the predictions for each of `samples`, in image coordinates.
            category_id: the model's category, which is used if the dataset has none.

        Returns:
            A COCO results list with the dataset's image ids.
        """
        if self.dataset.category_ids:
            category_id = self.dataset.category_ids[0]
        return [
            entry
            for sample, sample_poses in zip(self.samples, poses, strict=True)
            for entry in sample_poses.to_coco(sample.image.id, category_id)
        ]

    def get_poses(self, results: list[Any]) -> Sequence[Poses]:
        """Return the poses in `results` for each of `samples`, with the fields that are scored."""
        keypoint_count = len(self.dataset.get_labelled_skeleton())
        entries_by_image = defaultdict(list)
        for entry in results:
            entries_by_image[entry["image_id"]].append(entry)

        def create_poses(entries: list[Any]) -> Poses:
            values = np.reshape([entry["keypoints"] for entry in entries], (-1, keypoint_count, 3))
            scores = np.array([entry["score"] for entry in entries])
            return Poses(values[..., :2], values[..., 2], scores)

        return [create_poses(entries_by_image[sample.image.id]) for sample in self.samples]

    def count_predictions(self, results: list[Any]) -> int:
        """Return the number of predicted instances in `results`."""
        return len(results)

    @property
    def results_file_name(self) -> str:
        """The default name of the results file."""
        return f"results_{Path(self.dataset.source).stem}.json"

    def read_results(self, path: Path) -> list[Any]:
        """Read the results file `path`, which any tool may have written.

        Raises:
            InputError: if the file is malformed or does not match the dataset.
        """
        return coco_results.read_results(path, self.dataset)

    def adapt_to_results(self, results: list[Any]) -> Self:
        """Return the evaluator that scores `results`, as returned by `read_results`.

        Body-only predictions are scored on the body keypoints of a COCO-WholeBody dataset.
        """
        if not results:
            return self
        return type(self)(self.dataset.select_body_keypoints(len(results[0]["keypoints"]) // 3))

    def claim_output(self, path: Path) -> AbstractContextManager[None]:
        """Return a context manager that locks `path` for `write_results`.

        Raises:
            InputError: if `path` is locked, or exists and is not a results file.
        """
        return outputs.claim_output(path, "a results file", outputs.is_keypoint_results_file)

    def write_results(self, path: Path, results: list[Any]) -> None:
        """Write `results` to the file `path`."""
        files.write_json(path, results)

    # Held-out split

    def get_holdout_weight(self, image: AnnotatedImage) -> int:
        """Return how much a labelled `image` adds to the size of a held-out split.

        An image of weight 0 is never validated on.
        """
        return 1

    def compute_holdout_size(self, total_weight: int) -> int:
        """Return the target weight of the held-out split, given that of all labelled images."""
        return min(max(round(HOLDOUT_FRACTION * total_weight), 1), MAX_HOLDOUT_SIZE)

    # Text for reports

    def describe_dataset(self) -> list[str]:
        """Return the protocol's additional lines for the summary of `crnet data check`."""
        return []

    def describe_details(self, details: dict[str, Any]) -> list[str]:
        """Return lines that summarize the result of `compute_details`."""
        return []

    def tabulate_keypoints(self, details: dict[str, Any]) -> dict[str, list[Any]]:
        """Return the per-keypoint table of the result of `compute_details`.

        Returns:
            Each column's heading with its K values, in skeleton order. Empty if there is no table.
        """
        return {}

    def explain_missing_scores(self) -> str | None:
        """Return why scores are None on this dataset for any results, or None if they are not."""
        return None
