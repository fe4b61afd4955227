"""The state of one tracked instance: its pose, size and velocity."""

import math

import numpy as np

from crnet_jax.video.smoothing import FilterState, OneEuro

_DECAY_TIME_CONSTANT_SECONDS = 0.25  # Of the moving averages of velocity, size and weights.
_MIN_BODY_LENGTH_PIXELS = 16


class Track:
    """A constant-velocity model of one instance.

    In all methods, `keypoints` are pixel coordinates of shape (K, 2), `weights` are confidences of
    shape (K,) that are 0 for an unreliable keypoint, and `time` is in seconds.

    Args:
        track_id: The ID that the tracker reports for this instance.
        keypoints: The first observed pose.
        weights: The weights of that pose.
        time: The time of that pose.

    Attributes:
        last_seen_time: The time of the latest observation.
        weights: The decaying maximum of each keypoint's observed weights.
        body_length: The moving average of the longer side of the pose's bounding box, in pixels.
    """

    def __init__(
        self, track_id: int, keypoints: np.ndarray, weights: np.ndarray, time: float
    ) -> None:
        self.track_id = track_id
        self.last_seen_time = time
        self.weights = weights
        self._start_time = time
        self._keypoints = keypoints
        self._velocity = np.zeros(2)  # Of the whole instance, in pixels per second.
        self.body_length = self._measure_body_length()
        self._filter_state = FilterState(keypoints, np.zeros_like(keypoints))
        self._was_reliable = weights > 0

    def predict_keypoints(self, time: float) -> np.ndarray:
        """Return the keypoints (K, 2) extrapolated to `time`."""
        return self._keypoints + self._velocity * (time - self.last_seen_time)

    def compute_distances(self, keypoints: np.ndarray, time: float) -> np.ndarray:
        """Return the distances (..., K) of `keypoints` (..., K, 2) from the prediction at `time`.

        The unit is the body length.
        """
        return np.linalg.norm(keypoints - self.predict_keypoints(time), axis=-1) / self.body_length

    def compute_pose_residual(
        self, keypoints: np.ndarray, weights: np.ndarray, time: float
    ) -> float:
        """Return the mean distance of the reliable `keypoints` from the prediction at `time`.

        The median translation is removed first. The unit is the body length.
        """
        offsets = (keypoints - self.predict_keypoints(time))[weights > 0]
        residuals = np.linalg.norm(offsets - np.median(offsets, axis=0), axis=1)
        return residuals.mean() / self.body_length

    def smooth_keypoints(
        self, one_euro: OneEuro, keypoints: np.ndarray, is_reliable: np.ndarray, time: float
    ) -> np.ndarray:
        """Filter an observed pose. Call this before `update_state` for the same frame.

        The filter state moves at the track's velocity, so that constant motion has no lag.

        Args:
            one_euro: The filter.
            keypoints: The observed pose.
            is_reliable: A mask of shape (K,). An unreliable keypoint is not filtered, and does not
                affect the result of later frames.
            time: The time of the observation.

        Returns:
            The filtered keypoints, of shape (K, 2).
        """
        elapsed_seconds = time - self.last_seen_time
        translated_state = self._filter_state._replace(
            keypoints=self._filter_state.keypoints + self._velocity * elapsed_seconds
        )
        filtered_state = one_euro.filter_keypoints(
            translated_state, keypoints, elapsed_seconds, self.body_length
        )
        should_filter = (is_reliable & self._was_reliable)[:, None]
        self._filter_state = FilterState(
            keypoints=np.where(should_filter, filtered_state.keypoints, keypoints),
            velocities=np.where(should_filter, filtered_state.velocities, 0),
        )
        self._was_reliable = is_reliable
        return self._filter_state.keypoints

    def update_state(
        self, keypoints: np.ndarray, weights: np.ndarray, time: float, gain: float
    ) -> None:
        """Correct the predicted pose, the velocity and the body length with an observation.

        Args:
            keypoints: The observed pose.
            weights: The weights of that pose.
            time: The time of the observation.
            gain: In [0, 1]. 0 keeps the predicted pose, and 1 replaces it with the observed one.
        """
        elapsed_seconds = time - self.last_seen_time
        predicted_keypoints = self.predict_keypoints(time)
        offsets = keypoints - predicted_keypoints
        is_comparable = (weights > 0) & (self.weights > 0)
        innovation = gain * np.median(offsets[is_comparable], axis=0) if is_comparable.any() else 0
        decay = math.exp(-elapsed_seconds / _DECAY_TIME_CONSTANT_SECONDS)
        # With this lower bound, a new track uses the mean velocity since its first frame.
        track_age = time - self._start_time
        velocity_gain = max(gain * (1 - decay), elapsed_seconds / track_age)

        self._velocity = self._velocity + velocity_gain * innovation / elapsed_seconds
        keypoint_gains = np.where(self.weights > 0, gain, 1)[:, None]
        self._keypoints = np.where(
            weights[:, None] > 0,
            predicted_keypoints + keypoint_gains * offsets,
            predicted_keypoints + innovation,
        )
        self.weights = np.maximum(weights, self.weights * decay**gain)
        self.body_length += velocity_gain * (self._measure_body_length() - self.body_length)
        self.last_seen_time = time

    def _measure_body_length(self) -> float:
        confident_keypoints = self._keypoints[self.weights >= self.weights.max() / 10]
        return max(float(np.ptp(confident_keypoints, axis=0).max()), _MIN_BODY_LENGTH_PIXELS)
