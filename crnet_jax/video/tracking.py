"""Assigns persistent IDs to the instances in a video, by position, velocity and pose."""

import itertools
import math
from dataclasses import replace

import numpy as np
import scipy  # loads `scipy.optimize`, which is slow to import, on first use

from crnet_jax.checks import check_range
from crnet_jax.config import MAX_INSTANCES
from crnet_jax.errors import check_input
from crnet_jax.structures.poses import Poses
from crnet_jax.video.smoothing import OneEuro
from crnet_jax.video.track import Track

_MIN_KEYPOINT_SCORE = 0.1  # A keypoint with a lower score is unreliable: it may be anywhere.
_INFEASIBLE_COST = 1

# Distances from the predicted keypoints of a track, in body lengths.
_GATING_DISTANCE = 0.5
_GATING_DISTANCE_PER_SECOND = 0.5  # Added while the track is unmatched, for up to one second.
_OVERLAP_DISTANCE = 0.4
_DUPLICATE_KEYPOINT_DISTANCE = 0.1
_MAX_POSE_RESIDUAL = 0.04  # A pose with a larger residual may include a neighbor's keypoints.

_OVERLAP_TIME_CONSTANT_SECONDS = 0.2  # Of a track's update while it overlaps another track.


class Tracker:
    """An online tracker that takes the poses of one frame at a time.

    Args:
        smooth: The filter for the keypoints. True selects `OneEuro()`, and False disables it.
        min_score: The minimum score of a pose that starts a track, in [0, 1]. A pose with half of
            this score can continue a track.
        max_gap: The time for which an unmatched track keeps its ID, in [0, 60] seconds.
        instance_count: The number of instances in the video, if it is known. IDs are then at most
            this number, and a track keeps its ID across a gap of any length.

    Raises:
        InputError: If `min_score`, `max_gap` or `instance_count` is out of range.
    """

    def __init__(
        self,
        smooth: bool | OneEuro = False,
        min_score: float = 0.2,
        max_gap: float = 1.0,
        instance_count: int | None = None,
    ) -> None:
        check_input(0 <= min_score <= 1, f"min_score must be in [0, 1], got {min_score}")
        check_input(0 <= max_gap <= 60, f"max_gap must be in [0, 60] seconds, got {max_gap}")
        check_range("instance_count", instance_count, 1, MAX_INSTANCES)
        self._instance_count = instance_count
        self._filter: OneEuro | None = None
        if smooth:
            self._filter = smooth if isinstance(smooth, OneEuro) else OneEuro()
        self._min_score = min_score
        self._max_gap = max_gap
        self._tracks: list[Track] = []
        self._expired_tracks: list[Track] = []  # Only with an `instance_count`.
        self._unused_ids = itertools.count(1)
        self._time = -math.inf

    def update(self, poses: Poses, time: float) -> Poses:
        """Match the poses of the next frame to the tracks, and start tracks for new instances.

        Args:
            poses: The predictions for the frame.
            time: The time of the frame, in seconds.

        Returns:
            The poses that belong to a track, in their original order, with `track_ids` that start
            at 1. Their keypoints are filtered if `smooth` is set.

        Raises:
            InputError: If `time` is not greater than in the previous call.
        """
        check_input(
            time > self._time,
            f"time must be greater than the previous frame's time {self._time}, got {time}",
        )
        self._remove_expired_tracks()
        self._time = time
        keypoints = poses.keypoints
        weights = _compute_keypoint_weights(poses.keypoint_scores)
        distances = np.reshape(  # (tracks, instances, K)
            [track.compute_distances(keypoints, time) for track in self._tracks],
            (len(self._tracks), *weights.shape),
        )
        matches = self._match_instances(self._compute_costs(distances, weights), poses.scores)

        track_ids = np.zeros(len(poses), int)
        output_keypoints = keypoints.astype(np.float32)
        for instance_index, track_index in matches.items():
            track = self._tracks[track_index]
            track_ids[instance_index] = track.track_id
            if self._filter is not None:
                output_keypoints[instance_index] = track.smooth_keypoints(
                    self._filter, keypoints[instance_index], weights[instance_index] > 0, time
                )
            other_distances = np.delete(distances[:, instance_index], track_index, axis=0)
            self._update_track(
                track, keypoints[instance_index], weights[instance_index], other_distances
            )

        # Where instances overlap, a network also predicts poses that combine their keypoints.
        matched_distances = distances[list(matches.values())]
        is_duplicate = (matched_distances < _DUPLICATE_KEYPOINT_DISTANCE).any(axis=0)
        is_distinct = (weights * is_duplicate).sum(axis=1) < weights.sum(axis=1) / 2
        is_unmatched = (track_ids == 0) & is_distinct
        new_ids = self._assign_new_ids(poses, weights, is_unmatched, set(matches.values()))
        self._tracks, self._expired_tracks = (
            [track for track in tracks if track.track_id not in new_ids.values()]
            for tracks in (self._tracks, self._expired_tracks)
        )
        for instance_index, track_id in new_ids.items():
            track_ids[instance_index] = track_id
            self._tracks.append(
                Track(track_id, keypoints[instance_index], weights[instance_index], time)
            )
        return replace(poses, keypoints=output_keypoints, track_ids=track_ids).select(track_ids > 0)

    def _remove_expired_tracks(self) -> None:
        """Remove the tracks unmatched for over `max_gap`, whose motion no longer predicts them."""
        active_tracks = []
        for track in self._tracks:
            if self._time - track.last_seen_time <= self._max_gap:
                active_tracks.append(track)
            elif self._instance_count is not None:
                self._expired_tracks.append(track)
        self._tracks = active_tracks

    def _assign_new_ids(
        self, poses: Poses, weights: np.ndarray, is_unmatched: np.ndarray, matched_tracks: set[int]
    ) -> dict[int, int]:
        """Return the ID of each instance index that starts a track.

        With an `instance_count`, the unmatched tracks pass their IDs to the nearest poses, at any
        distance, and new IDs are used only for the remaining poses.

        Args:
            poses: The predictions for the frame.
            weights: Their keypoint weights, of shape (instances, K).
            is_unmatched: (instances,) bool: the poses that may start a track.
            matched_tracks: The indices of the tracks that have a pose in this frame.
        """
        is_confident = is_unmatched & (poses.scores >= self._min_score)
        if self._instance_count is None:
            return {
                index: next(self._unused_ids) for index in np.flatnonzero(is_confident).tolist()
            }

        lost_tracks = self._expired_tracks + [
            track for index, track in enumerate(self._tracks) if index not in matched_tracks
        ]
        order = np.argsort(-poses.scores, kind="stable")
        candidates = order[is_confident[order]][: self._instance_count - len(matched_tracks)]
        distances = np.reshape(
            [
                track.compute_distances(poses.keypoints[candidates], track.last_seen_time)
                * track.body_length
                for track in lost_tracks
            ],
            (len(lost_tracks), *weights[candidates].shape),
        )
        costs = (distances * weights[candidates]).sum(axis=-1) / weights[candidates].sum(axis=-1)
        new_ids = {
            int(candidates[column]): lost_tracks[row].track_id
            for row, column in zip(*scipy.optimize.linear_sum_assignment(costs), strict=True)
        }
        for index in candidates.tolist():
            if index not in new_ids:
                new_ids[index] = next(self._unused_ids)
        return new_ids

    def _compute_costs(self, distances: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Compute the assignment costs.

        Args:
            distances: In body lengths, of shape (tracks, instances, K).
            weights: The keypoint weights, of shape (instances, K).

        Returns:
            Costs of shape (tracks, instances), which are `_INFEASIBLE_COST` outside the gate.
        """
        costs = np.full(distances.shape[:2], _INFEASIBLE_COST, float)
        for track_index, track in enumerate(self._tracks):
            gap_seconds = min(self._time - track.last_seen_time, 1)
            gating_distance = _GATING_DISTANCE + _GATING_DISTANCE_PER_SECOND * gap_seconds
            # The cap keeps a few outlier keypoints from preventing a match.
            relative_distances = (distances[track_index] / gating_distance).clip(max=2)
            pair_weights = weights * track.weights
            total_weights = pair_weights.sum(axis=1)
            weighted_sums = (pair_weights * relative_distances).sum(axis=1)
            mean_distances = weighted_sums / total_weights.clip(min=1e-12)
            # At similar distances, prefer a recent and complete track to a stale or partial one.
            staleness_penalty = 0.1 * gap_seconds + 0.09 * (1 - track.weights.mean())
            is_feasible = (mean_distances < 1) & (total_weights > 1e-12)
            costs[track_index, is_feasible] = 0.8 * mean_distances[is_feasible] + staleness_penalty
        return costs

    def _match_instances(self, costs: np.ndarray, scores: np.ndarray) -> dict[int, int]:
        """Return the track index of each matched instance index.

        High-score instances are matched first. Low-score ones, which are often partial poses, are
        matched to the remaining tracks.
        """
        is_high_score = scores >= self._min_score
        is_low_score = ~is_high_score & (scores >= self._min_score / 2)
        matches: dict[int, int] = {}
        for is_candidate in (is_high_score, is_low_score):
            stage_costs = np.where(is_candidate, costs, _INFEASIBLE_COST)
            stage_costs[list(matches.values())] = _INFEASIBLE_COST
            track_indices, instance_indices = scipy.optimize.linear_sum_assignment(stage_costs)
            for track_index, instance_index in zip(track_indices, instance_indices, strict=True):
                if stage_costs[track_index, instance_index] < _INFEASIBLE_COST:
                    matches[instance_index] = track_index
        return matches

    def _update_track(
        self, track: Track, keypoints: np.ndarray, weights: np.ndarray, other_distances: np.ndarray
    ) -> None:
        """Update `track` with its matched pose.

        A network swaps keypoints between overlapping instances, and such a pose would corrupt the
        track's velocity and shape. The track then uses a low gain, and only the keypoints that are
        nearer to it than to any other track.

        Args:
            track: The matched track.
            keypoints: The pose, of shape (K, 2).
            weights: Its keypoint weights, of shape (K,).
            other_distances: Its distances from the other tracks, of shape (tracks - 1, K).
        """
        time = self._time
        gain = 1.0
        overlaps = (np.median(other_distances[:, weights > 0], axis=1) < _OVERLAP_DISTANCE).any()
        if overlaps and track.compute_pose_residual(keypoints, weights, time) > _MAX_POSE_RESIDUAL:
            is_nearest = track.compute_distances(keypoints, time) <= other_distances.min(axis=0)
            weights = weights * is_nearest
            gain = 1 - math.exp((track.last_seen_time - time) / _OVERLAP_TIME_CONSTANT_SECONDS)
        track.update_state(keypoints, weights, time, gain)


def _compute_keypoint_weights(keypoint_scores: np.ndarray) -> np.ndarray:
    """Zero the unreliable scores (instances, K). Each instance's best keypoint stays positive."""
    max_scores = keypoint_scores.max(axis=1, keepdims=True, initial=0)
    is_reliable = keypoint_scores >= np.minimum(_MIN_KEYPOINT_SCORE, max_scores)
    return np.where(is_reliable, np.maximum(keypoint_scores, 1e-6), 0)
