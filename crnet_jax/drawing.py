"""Visualization of poses and heatmaps on images."""

import colorsys
from typing import Protocol

import cv2
import numpy as np

from crnet_jax.structures.skeleton import Skeleton

Color = tuple[float, ...]
"""RGB, with channels in [0, 255]."""

SUBPIXEL_BITS = 4
"""The number of fractional bits in the fixed-point coordinates that OpenCV draws at."""

_FIRST_HUE = 0.33
_HUE_STEP = 0.618  # the golden ratio, which spreads any number of hues evenly
_OUTLINE_COLOR = 20, 20, 20
_LEFT_KEYPOINT_COLOR = 255, 255, 255
_HEATMAP_COLOR = 255, 230, 40


class DrawablePoses(Protocol):
    """The fields of `Poses` that drawing reads. `Poses.draw` depends on this module."""

    @property
    def keypoints(self) -> np.ndarray:
        """(N, K, 2) x and y in pixels."""

    @property
    def keypoint_scores(self) -> np.ndarray:
        """(N, K) keypoint scores."""

    @property
    def scores(self) -> np.ndarray:
        """(N,) instance scores, in descending order."""

    @property
    def track_ids(self) -> np.ndarray | None:
        """(N,) 1-based track ids, or None outside a video."""


def to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Convert pixel coordinates to int32 with `SUBPIXEL_BITS` fractional bits."""
    return np.round(points * 2**SUBPIXEL_BITS).astype(np.int32)


def draw_poses(
    image: np.ndarray, poses: DrawablePoses, skeleton: Skeleton, min_score: float = 0.1
) -> np.ndarray:
    """Draw poses on a copy of an image, with one color per instance or per track.

    Args:
        image: a (H, W, 3) RGB uint8 array.
        poses: the instances, in the pixel coordinates of `image`.
        skeleton: defines the limbs, and the left keypoints, which are drawn in white.
        min_score: instances and keypoints with a lower score are omitted.

    Returns:
        A new (H, W, 3) RGB uint8 array.
    """
    output = image.copy()
    # Reversed, so that the highest-scoring instance is drawn on top.
    for index in np.flatnonzero(poses.scores >= min_score)[::-1]:
        is_visible = poses.keypoint_scores[index] >= min_score
        if not is_visible.any():
            continue
        track_id = None if poses.track_ids is None else int(poses.track_ids[index])
        color = _get_instance_color(int(index) if track_id is None else track_id - 1)
        keypoints = poses.keypoints[index]
        line_width = _compute_line_width(keypoints[is_visible], max(image.shape[:2]))
        _draw_instance(output, keypoints, is_visible, skeleton, color, line_width)
        if track_id is not None:
            _draw_label(output, str(track_id), keypoints[is_visible], color, line_width)
    return output


def _get_instance_color(color_index: int) -> Color:
    hue = (_FIRST_HUE + color_index * _HUE_STEP) % 1
    return tuple(255 * channel for channel in colorsys.hsv_to_rgb(hue, 0.8, 1))


def _compute_line_width(keypoints: np.ndarray, image_size: int) -> float:
    """Return a width proportional to the instance's size, and smaller for dense skeletons.

    It is clipped relative to `image_size`, so that lines stay visible in a downscaled image.
    """
    density_factor = max(len(keypoints) / 17, 1) ** 0.5
    width = np.ptp(keypoints, axis=0).max() / 70 / density_factor
    return max(float(np.clip(width, image_size / 700, image_size / 160)), 1)


def _draw_instance(
    image: np.ndarray,
    keypoints: np.ndarray,
    is_visible: np.ndarray,
    skeleton: Skeleton,
    color: Color,
    line_width: float,
) -> None:
    """Draw limbs and keypoints in place, with a dark outline for contrast on any background."""
    points = to_fixed_point(keypoints).tolist()
    limbs = [(start, end) for start, end in skeleton.limbs if is_visible[start] and is_visible[end]]

    def draw_limbs(limb_color: Color, width: float) -> None:
        for start, end in limbs:
            cv2.line(
                image,
                points[start],
                points[end],
                limb_color,
                round(width),
                cv2.LINE_AA,
                SUBPIXEL_BITS,
            )

    def draw_disc(center: list[int], radius: float, disc_color: Color) -> None:
        cv2.circle(image, center, round(radius), disc_color, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)

    draw_limbs(_OUTLINE_COLOR, line_width + max(line_width / 2, 1))
    draw_limbs(color, line_width)

    connected_indices = {index for limb in limbs for index in limb}
    is_left = skeleton.left_side
    for index in np.flatnonzero(is_visible):
        relative_radius = 0.8 if index in connected_indices else 1.3
        radius = (0.7 + line_width * relative_radius) * 2**SUBPIXEL_BITS
        draw_disc(points[index], 1.3 * radius, _OUTLINE_COLOR)
        draw_disc(points[index], radius, _LEFT_KEYPOINT_COLOR if is_left[index] else color)


def _draw_label(
    image: np.ndarray, text: str, keypoints: np.ndarray, color: Color, line_width: float
) -> None:
    """Draw `text` in place above the topmost keypoint, shifted to stay inside the image."""
    font = cv2.FONT_HERSHEY_SIMPLEX
    font_scale = 0.25 + line_width / 8
    thickness = max(round(2 * font_scale), 1)
    (text_width, text_height), _ = cv2.getTextSize(text, font, font_scale, thickness)
    margin = round(1 + line_width / 2)
    x, y = keypoints[keypoints[:, 1].argmin()]
    left = round(max(min(x - text_width / 2, image.shape[1] - text_width - margin), margin))
    bottom = round(max(y - 4 * line_width - margin, text_height + margin))
    top_left = left - margin, bottom - text_height - margin
    bottom_right = left + text_width + margin, bottom + margin
    cv2.rectangle(image, top_left, bottom_right, color, cv2.FILLED)
    cv2.putText(
        image, text, (left, bottom), font, font_scale, _OUTLINE_COLOR, thickness, cv2.LINE_AA
    )


def draw_heatmaps(image: np.ndarray, heatmaps: np.ndarray) -> np.ndarray:
    """Overlay the per-pixel maximum of heatmaps on a dimmed copy of an image.

    Args:
        image: a (H, W, 3) RGB uint8 array.
        heatmaps: (h, w, K) values, which are resized to (H, W) and clipped to [0, 1].

    Returns:
        A new (H, W, 3) RGB uint8 array.
    """
    height, width = image.shape[:2]
    alpha = cv2.resize(heatmaps.max(axis=-1), (width, height), interpolation=cv2.INTER_LINEAR)
    alpha = alpha.clip(0, 1)[..., None]
    return ((1 - alpha) * 0.5 * image + alpha * np.array(_HEATMAP_COLOR)).astype(np.uint8)
