"""The One Euro filter (Casiez, Roussel and Vogel, 2012)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from crnet_jax.errors import check_input


class FilterState(NamedTuple):
    """The state of the One Euro filter for one instance.

    Attributes:
        keypoints: The filtered coordinates in pixels, of shape (K, 2).
        velocities: The filtered velocities in pixels per second, of shape (K, 2).
    """

    keypoints: np.ndarray
    velocities: np.ndarray


@dataclass(frozen=True)
class OneEuro:
    """A low-pass filter whose cutoff rises with speed: low jitter at rest, and low lag in motion.

    Attributes:
        min_cutoff: The cutoff frequency for a stationary keypoint, in Hz. Lower values reduce
            jitter.
        beta: The increase of the cutoff, in Hz, per body length per second of speed. Higher values
            reduce lag.
        speed_cutoff: The cutoff frequency for the speed estimate, in Hz.

    Raises:
        InputError: If a cutoff is not positive, or `beta` is negative.
    """

    min_cutoff: float = 1.0
    beta: float = 10.0
    speed_cutoff: float = 1.0

    def __post_init__(self) -> None:
        check_input(self.min_cutoff > 0, f"min_cutoff must be positive, got {self.min_cutoff}")
        check_input(self.beta >= 0, f"beta must be non-negative, got {self.beta}")
        check_input(
            self.speed_cutoff > 0, f"speed_cutoff must be positive, got {self.speed_cutoff}"
        )

    def filter_keypoints(
        self, state: FilterState, keypoints: np.ndarray, elapsed_seconds: float, body_length: float
    ) -> FilterState:
        """Apply one step of the filter, and return its next state.

        Args:
            state: The state after the previous observation.
            keypoints: The observed coordinates in pixels, of shape (K, 2).
            elapsed_seconds: The time since the previous observation.
            body_length: The size of the instance in pixels. It normalizes the speeds, so that
                `beta` does not depend on the resolution.
        """
        displacements = keypoints - state.keypoints
        velocity_gain = _compute_smoothing_factor(self.speed_cutoff, elapsed_seconds)
        velocity_errors = displacements / elapsed_seconds - state.velocities
        velocities = state.velocities + velocity_gain * velocity_errors
        speeds = np.linalg.norm(velocities, axis=1, keepdims=True) / body_length
        gains = _compute_smoothing_factor(self.min_cutoff + self.beta * speeds, elapsed_seconds)
        return FilterState(state.keypoints + gains * displacements, velocities)


def _compute_smoothing_factor(
    cutoff: float | np.ndarray, elapsed_seconds: float
) -> float | np.ndarray:
    return 1 / (1 + 1 / (2 * math.pi * cutoff * elapsed_seconds))
