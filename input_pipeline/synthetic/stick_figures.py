"""Synthetic images of stick figures with COCO's 17 keypoints, written as a COCO dataset.

The order of the random draws determines the images of a seed, on which the stored test models and
the scores in the docs depend.
"""

import colorsys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from crnet_jax import geometry
from crnet_jax.drawing import SUBPIXEL_BITS, Color, to_fixed_point
from crnet_jax.io.files import write_json
from crnet_jax.io.images import write_image
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.threads import map_in_threads

IMAGE_SIZE = 256
"""The height and width of a synthetic image, in pixels."""
MAX_FIGURES = 4

_MAX_PLACEMENT_ATTEMPTS = 30
_MAX_OVERLAP_FRACTION = 0.05  # of a new figure's mask, so figures touch but stay mostly visible

# Lengths are fractions of the figure's height.
_HEAD_RADIUS = 0.095
_LIMB_WIDTH = 0.062

_KEYPOINT_INDICES = {name: index for index, name in enumerate(COCO.names)}

type CocoAnnotation = dict[str, Any]

SampleGenerator = Callable[[np.random.Generator], tuple[np.ndarray, list[CocoAnnotation]]]
"""A function that generates one RGB uint8 image and the annotations of its instances."""


class FigureColors(NamedTuple):
    """The RGB colors of a figure, with channels in [0, 255]."""

    shirt: Color
    trousers: Color
    skin: Color
    facial_features: Color


_MASK_COLORS = FigureColors(*[(255, 255, 255)] * 4)


def write_split(
    directory: Path,
    split: str,
    image_count: int,
    seed: int,
    generate: SampleGenerator | None = None,
) -> None:
    """Generate a synthetic split, and write it in COCO's directory layout.

    Args:
        directory: the dataset root. Images go to `directory / split`, and annotations to
            `get_annotation_path(directory, split)`.
        split: the name of the split.
        image_count: the number of images.
        seed: with an image's index, it determines the image. Use a different one for each split.
        generate: the image generator. The default is `generate_sample`.
    """
    generator = generate_sample if generate is None else generate

    def write_sample(image_id: int) -> tuple[dict[str, Any], list[CocoAnnotation]]:
        image, instances = generator(np.random.default_rng([seed, image_id]))
        file_name = f"{image_id:05d}.jpg"
        write_image(directory / split / file_name, image)
        entry = {"id": image_id, "file_name": file_name, "width": IMAGE_SIZE, "height": IMAGE_SIZE}
        return entry, instances

    images = []
    annotations: list[CocoAnnotation] = []
    for entry, instances in map_in_threads(write_sample, range(image_count)):
        images.append(entry)
        for instance in instances:
            annotations.append({"id": len(annotations) + 1, "image_id": entry["id"], **instance})
    limbs = [[start + 1, end + 1] for start, end in COCO.limbs]  # COCO's indices are 1-based
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 1, "name": "person", "keypoints": COCO.names, "skeleton": limbs}],
    }
    write_json(get_annotation_path(directory, split), content)


def get_annotation_path(directory: Path, split: str) -> Path:
    """Return the path of the annotation file of `split` in the dataset root `directory`."""
    return directory / "annotations" / f"person_keypoints_{split}.json"


def generate_sample(rng: np.random.Generator) -> tuple[np.ndarray, list[CocoAnnotation]]:
    """Generate an image of 1 to `MAX_FIGURES` figures that barely overlap.

    Returns:
        The (H, W, 3) RGB uint8 image, and the COCO annotation of each figure, without ids.
    """
    image = generate_background(rng)
    figure_count = rng.integers(1, MAX_FIGURES + 1)
    occupied_mask = np.zeros(image.shape[:2], bool)
    annotations = []
    for _ in range(figure_count):
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            height = IMAGE_SIZE * rng.uniform(0.42, 0.95 - 0.08 * figure_count)
            keypoints = sample_pose(rng) * height
            top_left, bottom_right = keypoints.min(axis=0), keypoints.max(axis=0)
            margin = 0.07 * height
            max_offset = np.maximum(IMAGE_SIZE - 2 * margin - (bottom_right - top_left), 0)
            keypoints += margin - top_left + rng.uniform(0, 1, 2) * max_offset
            mask = render_figure_mask(keypoints, height)
            if (mask & occupied_mask).sum() < _MAX_OVERLAP_FRACTION * mask.sum():
                occupied_mask |= mask
                draw_figure(image, keypoints, height, sample_colors(rng))
                annotations.append(create_annotation(keypoints, mask))
                break
    return image, annotations


def generate_background(rng: np.random.Generator) -> np.ndarray:
    """Return a smooth, dark (H, W, 3) RGB uint8 image."""
    coarse_image = rng.uniform(20, 110) + rng.uniform(-20, 20, (4, 4, 3))
    size = IMAGE_SIZE, IMAGE_SIZE
    return cv2.resize(coarse_image.astype(np.uint8), size, interpolation=cv2.INTER_CUBIC)


def render_figure_mask(keypoints: np.ndarray, height: float) -> np.ndarray:
    """Return the (H, W) bool mask of a figure with (17, 2) `keypoints`, `height` pixels tall."""
    coverage = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8)
    draw_figure(coverage, keypoints, height, _MASK_COLORS)
    return coverage > 127


def _compute_offset(degrees: float, length: float) -> np.ndarray:
    """Return a (2,) vector of `length` that points down at 0 degrees, and toward +x at 90."""
    return length * np.array([np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])


def sample_pose(rng: np.random.Generator) -> np.ndarray:
    """Sample the (17, 2) keypoints of a figure of height 1, centered near the origin.

    The figure faces the viewer, so its left side is at +x.
    """
    keypoints = np.zeros((len(COCO), 2))
    head = np.array([rng.uniform(-0.02, 0.02), -0.42])
    head_angle = rng.uniform(-15, 15)
    keypoints[_KEYPOINT_INDICES["nose"]] = head + _compute_offset(head_angle, 0.03)
    for side, sign in (("left", 1), ("right", -1)):
        upper_arm_angle = rng.uniform(15, 125)
        thigh_angle = rng.uniform(-3, 40)
        forearm_angle = upper_arm_angle + rng.uniform(-30, 70)
        shin_angle = thigh_angle + rng.uniform(-25, 10)
        shoulder = np.array([sign * 0.11, -0.27])
        elbow = shoulder + _compute_offset(sign * upper_arm_angle, 0.17)
        hip = np.array([sign * 0.07, 0.03])
        knee = hip + _compute_offset(sign * thigh_angle, 0.22)
        points = {
            "eye": head + _compute_offset(head_angle + sign * 120, 0.048),
            "ear": head + _compute_offset(head_angle + sign * 90, _HEAD_RADIUS),
            "shoulder": shoulder,
            "elbow": elbow,
            "wrist": elbow + _compute_offset(sign * forearm_angle, 0.16),
            "hip": hip,
            "knee": knee,
            "ankle": knee + _compute_offset(sign * shin_angle, 0.22),
        }
        for part, point in points.items():
            keypoints[_KEYPOINT_INDICES[f"{side}_{part}"]] = point
    rotation = geometry.create_similarity_matrix(
        np.zeros(2), (1, 1), scale=1, degrees=rng.uniform(-20, 20)
    )
    return geometry.transform_points(rotation, keypoints)


def _convert_hsv_to_rgb(hue: float, saturation: float, value: float) -> Color:
    return tuple(255 * channel for channel in colorsys.hsv_to_rgb(hue, saturation, value))


def sample_colors(rng: np.random.Generator) -> FigureColors:
    """Sample the colors of a figure. The shirt and the trousers have similar hues."""
    shirt_hue = rng.uniform()
    shirt = _convert_hsv_to_rgb(shirt_hue, rng.uniform(0.6, 1), rng.uniform(0.85, 1))
    trousers_hue = (shirt_hue + rng.uniform(-0.08, 0.08)) % 1
    trousers = _convert_hsv_to_rgb(trousers_hue, rng.uniform(0.6, 1), rng.uniform(0.55, 0.75))
    skin_hue = rng.uniform(0.04, 0.11)
    skin = _convert_hsv_to_rgb(skin_hue, rng.uniform(0.15, 0.55), rng.uniform(0.7, 1))
    return FigureColors(shirt, trousers, skin, facial_features=_convert_hsv_to_rgb(0, 0, 0.1))


def draw_figure(
    image: np.ndarray, keypoints: np.ndarray, height: float, colors: FigureColors
) -> None:
    """Draw an antialiased figure on `image`, in place.

    Args:
        image: a (H, W, 3) or (H, W) uint8 array.
        keypoints: (17, 2) x and y in pixels, in COCO's order.
        height: the figure's height in pixels, which scales its head and the width of its limbs.
        colors: the colors of its parts.
    """
    shirt, trousers, skin, facial_features = colors
    points = dict(zip(COCO.names, to_fixed_point(keypoints).tolist(), strict=True))
    limb_width = max(round(_LIMB_WIDTH * height), 1)

    def draw_limb(start: str, end: str, color: Color) -> None:
        cv2.line(image, points[start], points[end], color, limb_width, cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_disc(center: list[int], relative_radius: float, color: Color) -> None:
        radius = round(relative_radius * height * 2**SUBPIXEL_BITS)
        cv2.circle(image, center, radius, color, cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)

    torso = ["left_shoulder", "right_shoulder", "right_hip", "left_hip"]
    torso_polygon = np.array([points[name] for name in torso])
    cv2.fillPoly(image, [torso_polygon], shirt, cv2.LINE_AA, SUBPIXEL_BITS)
    for start, end in zip(torso, torso[1:] + torso[:1], strict=True):
        draw_limb(start, end, shirt)
    head_center = np.add(points["left_ear"], points["right_ear"]) // 2
    draw_disc(head_center.tolist(), _HEAD_RADIUS, skin)
    draw_disc(points["nose"], 0.014, facial_features)
    for side in ("left", "right"):
        draw_limb(f"{side}_hip", f"{side}_knee", trousers)
        draw_limb(f"{side}_knee", f"{side}_ankle", shirt)
        draw_limb(f"{side}_shoulder", f"{side}_elbow", shirt)
        draw_limb(f"{side}_elbow", f"{side}_wrist", trousers)
        draw_disc(points[f"{side}_wrist"], 0.04, skin)
        draw_disc(points[f"{side}_ear"], 0.024, skin)
        draw_disc(points[f"{side}_eye"], 0.017, facial_features)


def create_annotation(
    keypoints: np.ndarray, mask: np.ndarray, is_occluded: np.ndarray | bool = False
) -> CocoAnnotation:
    """Create the COCO annotation of a figure, without `id` and `image_id`.

    Args:
        keypoints: (17, 2) x and y in pixels. Those outside the image are written as unlabelled.
        mask: the (H, W) bool mask that gives the box and the area.
        is_occluded: (17,) bool, or one value for all. Occluded keypoints have visibility 1, not 2.
    """
    is_inside = geometry.is_inside(keypoints, (IMAGE_SIZE, IMAGE_SIZE))
    visibility = np.broadcast_to(np.where(is_occluded, 1, 2), len(keypoints))
    labels = np.column_stack([keypoints.round(2), visibility]) * is_inside[:, None]
    return {
        "category_id": 1,
        "keypoints": labels.ravel().tolist(),
        "num_keypoints": int(is_inside.sum()),
        "bbox": list(cv2.boundingRect(mask.astype(np.uint8))),
        "area": int(mask.sum()),
        "iscrowd": 0,
    }
