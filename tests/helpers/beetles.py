"""A synthetic dataset of beetles seen from above, with eight keypoints unrelated to COCO's.

python -m tests.helpers.beetles DIR    # 300 training, 50 validation and 200 test images
"""

import sys
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from tests.helpers.support import write_json_file

KEYPOINT_NAMES = ["head", "thorax", "tail", "sting", "L_front", "R_front", "L_hind", "R_hind"]
LIMBS = [(0, 1), (1, 2), (2, 3), (1, 4), (1, 5), (2, 6), (2, 7)]
_MEAN_POSE = [(0, -32), (0, -12), (0, 16), (0, 42), (-30, -26), (30, -26), (-32, 30), (32, 30)]


def write_beetles(directory, split, image_count, seed):
    """Write a COCO dataset into `directory / split`, and return the path of its annotation file."""
    rng = np.random.default_rng(seed)
    images = []
    annotations = []
    (directory / split).mkdir(parents=True)
    for image_id in range(image_count):
        background = rng.uniform(20, 120, (6, 6, 3)).astype(np.uint8)
        image = cv2.resize(background, (256, 256), interpolation=cv2.INTER_CUBIC)
        for quadrant in rng.permutation(4)[: rng.integers(1, 4)]:
            points = _draw_beetle(image, quadrant, rng)
            keypoints = np.column_stack([points, np.full(len(points), 2)]).ravel().tolist()
            annotations.append({"image_id": image_id, "keypoints": keypoints})
        Image.fromarray(image).save(directory / split / f"{image_id}.jpg", quality=92)
        images.append({"id": image_id, "file_name": f"{image_id}.jpg"})
    categories = [{"id": 1, "keypoints": KEYPOINT_NAMES, "skeleton": LIMBS}]
    content = {"images": images, "annotations": annotations, "categories": categories}
    return write_json_file(directory / split / "_annotations.coco.json", content)


def _draw_beetle(image, quadrant, rng):
    """Draw a random beetle in one quadrant of `image`, and return its (8, 2) keypoints."""
    angle = rng.uniform(0, 2 * np.pi)
    scale = rng.uniform(0.8, 1.2)
    matrix = scale * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    center = 72 + 112 * np.array(divmod(quadrant, 2)) + rng.uniform(-10, 10, 2)
    points = np.round((_MEAN_POSE + rng.uniform(-6, 6, (8, 2))) @ matrix + center).astype(int)
    shell_color, leg_color = rng.uniform(120, 255, (2, 3)).tolist()
    shell_widths = {"thorax": 8, "tail": 20}  # by the keypoint at which the limb ends
    for start, end in reversed(LIMBS):
        color = shell_color if KEYPOINT_NAMES[end] in shell_widths else leg_color
        width = shell_widths.get(KEYPOINT_NAMES[end], 5)
        cv2.line(image, points[start], points[end], color, round(width * scale), cv2.LINE_AA)
    cv2.circle(image, points[0], round(8 * scale), leg_color, -1, cv2.LINE_AA)
    return points


if __name__ == "__main__":
    for seed, (split, image_count) in enumerate({"train": 300, "valid": 50, "test": 200}.items()):
        write_beetles(Path(sys.argv[1]), split, image_count, seed)
