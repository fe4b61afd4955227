"""The multi-person and single-person protocols of MPII Human Pose."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, override

import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.evaluation import Scores
from crnet_jax.evaluation.mpii import (
    GroundTruth,
    compute_multi_person_scores,
    compute_single_person_scores,
)
from crnet_jax.io import outputs
from crnet_jax.structures.annotations import AnnotatedImage, Group
from crnet_jax.structures.poses import Poses
from input_pipeline.evaluators.base import Evaluator
from input_pipeline.evaluators.eval_samples import EvalSample
from input_pipeline.formats.mpii import results as mpii_results

HOLDOUT_GROUP_COUNT = 350
"""The size of the validation split in the CRNet paper."""

# The largest distance from a group's bounds to the center of a member's pose, in group heights.
# In 350 real groups, every ground-truth pose is within half of it.
_MAX_CENTER_DISTANCE = 0.25


class MpiiEvaluator(Evaluator):
    """The base of both MPII protocols. A sample is a group, and its result is a `Poses`."""

    @abstractmethod
    def _select_members(self, group: Group, poses: Poses) -> Poses:
        """Return the predictions that are assigned to `group`, out of those on its crop."""

    @abstractmethod
    def _read_poses(self, path: Path) -> list[Poses]:
        """Return the poses of each entry of the results file `path`."""

    @functools.cached_property
    @override
    def samples(self) -> list[EvalSample]:
        samples_by_row = {
            group.row: EvalSample(image, group)
            for image in self.dataset.images
            for group in image.groups
            if group.row is not None
        }
        return [samples_by_row[row] for row in sorted(samples_by_row)]

    @property
    def _images_and_groups(self) -> list[tuple[AnnotatedImage, Group]]:
        return [(image, group) for image, group in self.samples if group is not None]

    @override
    def compute_details(self, results: list[Any]) -> dict[str, Any]:
        return {"sigmas": None, "max_detections": None}  # MPII's metrics use neither

    @override
    def create_results(self, poses: Sequence[Poses], category_id: int) -> list[Any]:
        return [
            self._select_members(group, sample_poses)
            for (_, group), sample_poses in zip(self._images_and_groups, poses, strict=True)
        ]

    @override
    def get_poses(self, results: list[Any]) -> Sequence[Poses]:
        return results

    @override
    def count_predictions(self, results: list[Any]) -> int:
        return sum(map(len, results))

    @override
    def read_results(self, path: Path) -> list[Any]:
        results = self._read_poses(path)
        check_input(
            len(results) == len(self.samples),
            f"{path}: has {len(results)} entries, but {self.dataset.source} has "
            f"{len(self.samples)} evaluation samples",
        )
        return results

    @override
    def adapt_to_results(self, results: list[Any]) -> Self:
        return self

    @override
    def claim_output(self, path: Path) -> AbstractContextManager[None]:
        check_input(
            path.suffix == ".mat",
            f"{path}: MPII results must be written to a .mat file, got the suffix {path.suffix!r}",
        )
        return outputs.claim_output(path, "a results file", mpii_results.is_results_file)

    def _create_ground_truths(self) -> list[GroundTruth]:
        self.dataset.get_labelled_skeleton()  # raises for a split without labels
        ground_truths = []
        for image, group in self._images_and_groups:
            labels = image.keypoints[list(group.members)]
            keypoints = np.where(labels[..., 2:] > 0, labels[..., :2], np.nan)
            ground_truths.append(GroundTruth(keypoints, np.array(group.head_sizes)))
        return ground_truths


class MpiiMultiPersonEvaluator(MpiiEvaluator):
    """Scores groups of several people by mAP, which ranks single keypoints and has no OKS curves.

    The protocol lets a model use a group's bounds and scale, but not its number of people.
    """

    results_file_name = "pred_keypoints_mpii_multi.mat"

    @override
    def compute_scores(self, results: list[Any]) -> Scores:
        return compute_multi_person_scores(self._create_ground_truths(), results)

    @override
    def write_results(self, path: Path, results: list[Any]) -> None:
        file_names = [sample.image.file_name for sample in self.samples]
        mpii_results.write_groups(path, file_names, results)

    @override
    def get_holdout_weight(self, image: AnnotatedImage) -> int:
        return _count_scored_groups(image)

    @override
    def compute_holdout_size(self, total_weight: int) -> int:
        if total_weight >= 2 * HOLDOUT_GROUP_COUNT:
            return HOLDOUT_GROUP_COUNT
        return super().compute_holdout_size(total_weight)

    @override
    def describe_dataset(self) -> list[str]:
        group_count = sum(map(_count_scored_groups, self.dataset.images))
        return [f"{group_count} multi-person groups"]

    @override
    def _select_members(self, group: Group, poses: Poses) -> Poses:
        poses = poses.select(_compute_center_distances(group, poses) <= _MAX_CENTER_DISTANCE)
        # Weighting by the instance score ranks a partial pose's keypoints below a full pose's.
        return replace(poses, keypoint_scores=poses.keypoint_scores * poses.scores[:, None])

    @override
    def _read_poses(self, path: Path) -> list[Poses]:
        return mpii_results.read_groups(path)


class MpiiSinglePersonEvaluator(MpiiEvaluator):
    """Scores by PCKh. Each group is one person, who is assigned at most one prediction."""

    allows_shared_images = True
    results_file_name = "pred.mat"

    @override
    def compute_scores(self, results: list[Any]) -> Scores:
        return compute_single_person_scores(self._create_ground_truths(), results)

    @override
    def write_results(self, path: Path, results: list[Any]) -> None:
        mpii_results.write_single_people(path, results)

    @override
    def _select_members(self, group: Group, poses: Poses) -> Poses:
        distances = _compute_center_distances(group, poses) / _MAX_CENTER_DISTANCE
        weighted_scores = poses.scores * np.exp(-(distances**2))
        return poses.select(np.argsort(-weighted_scores)[:1])

    @override
    def _read_poses(self, path: Path) -> list[Poses]:
        return mpii_results.read_single_people(path)


def _count_scored_groups(image: AnnotatedImage) -> int:
    return sum(group.row is not None for group in image.groups)


def _compute_center_distances(group: Group, poses: Poses) -> np.ndarray:
    """Return (N,): how far each pose's center is outside the group's bounds, in group heights."""
    weights = poses.keypoint_scores[..., None] + 1e-6
    centers = (poses.keypoints * weights).sum(axis=1) / weights.sum(axis=1)
    top_left, bottom_right = np.reshape(group.bounds, (2, 2))
    return np.abs(centers - centers.clip(top_left, bottom_right)).max(axis=1) / group.height
