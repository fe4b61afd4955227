"""Converts a COCO annotation file to the other supported dataset formats."""

import json
import shutil
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import scipy.io
import yaml

from crnet_jax.structures.known_skeletons import COCO, MPII
from tests.helpers.support import write_json_file


class _MpiiPerson(NamedTuple):
    keypoints: np.ndarray
    head_box: list[float]
    position: np.ndarray
    scale: float


def _group_by_image(annotation_file):
    """Return each image entry with its non-crowd annotations."""
    content = json.loads(annotation_file.read_text())
    annotations = defaultdict(list)
    for annotation in content["annotations"]:
        if not annotation["iscrowd"]:
            annotations[annotation["image_id"]].append(annotation)
    return [(image, annotations[image["id"]]) for image in content["images"]]


def export_yolo(
    annotation_file, image_directory, output_directory, /, split="train", dimension_count=3, **keys
):
    """Write a YOLO-pose dataset and return its directory. `keys` are added to `data.yaml`."""
    output_images = output_directory / "images" / split
    output_labels = output_directory / "labels" / split
    output_images.mkdir(parents=True)
    output_labels.mkdir(parents=True)
    for image, annotations in _group_by_image(annotation_file):
        name = image["file_name"]
        image_file = shutil.copyfile(image_directory / name, output_images / name)
        image_size = np.array([image["width"], image["height"]])
        lines = []
        for annotation in annotations:
            top_left, box_size = np.reshape(annotation["bbox"], (2, 2)) / image_size
            keypoints = np.reshape(annotation["keypoints"], (-1, 3)) / [*image_size, 1]
            values = [*(top_left + box_size / 2), *box_size, *keypoints[:, :dimension_count].flat]
            lines.append(" ".join(["0", *(f"{value:.6f}" for value in values)]) + "\n")
        if lines:
            (output_labels / f"{image_file.stem}.txt").write_text("".join(lines))
    config = {split: f"images/{split}", "kpt_shape": [len(keypoints), dimension_count], **keys}
    (output_directory / "data.yaml").write_text(yaml.safe_dump(config))
    return output_directory


def _convert_to_mpii(annotation):
    """Convert a synthetic figure's COCO annotation to MPII's 16 keypoints, in 1-based pixels."""
    coco_points = np.reshape(annotation["keypoints"], (-1, 3))[:, :2] + 1
    points = dict(zip(COCO.names, coco_points, strict=True))
    head_center = (points["left_ear"] + points["right_ear"]) / 2
    head_radius = np.hypot(*points["left_ear"] - points["right_ear"]) / 2
    points["pelvis"] = (points["left_hip"] + points["right_hip"]) / 2
    points["thorax"] = (points["left_shoulder"] + points["right_shoulder"]) / 2
    points["upper_neck"] = head_center + np.array([0, head_radius])
    points["head_top"] = head_center - np.array([0, head_radius])
    return _MpiiPerson(
        keypoints=np.array([points[name] for name in MPII.names]),
        head_box=[*head_center - 0.8 * head_radius, *head_center + 0.8 * head_radius],
        position=(points["pelvis"] + points["thorax"]) / 2,
        scale=0.024 * 1.6 * head_radius * 2**0.5,  # MPII's scale is 0.024 head box diagonals
    )


def _create_struct_array(rows):
    """Encode dicts as MATLAB does: a missing value is an empty matrix, as is a list of no rows."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    dtype = [(name, object) for name in names] if names else float
    array = np.empty((1, len(rows)), dtype)
    for column, row in enumerate(rows):
        array[0, column] = tuple(row.get(name, np.empty((0, 0))) for name in names)
    return array


def _create_cell_array(values):
    array = np.empty((len(values), 1), object)
    for row, value in enumerate(values):
        array[row, 0] = value
    return array


def _create_annorect(person, is_labelled):
    annorect = {"scale": person.scale, "objpos": dict(zip("xy", person.position, strict=True))}
    if is_labelled:
        points = [{"id": index, "x": x, "y": y} for index, (x, y) in enumerate(person.keypoints)]
        annorect |= dict(zip(["x1", "y1", "x2", "y2"], person.head_box, strict=True))
        annorect["annopoints"] = {"point": _create_struct_array(points[::-1])}
    return annorect


def export_mpii_release(annotation_file, image_directory, output_directory, test_images=0):
    """Write synthetic figures in the layout of the MPII release, and return its directory.

    The first `test_images` images form the test split. The figures of an image form one group,
    and a figure that is alone in its image is listed in `single_person`.
    """
    shutil.copytree(image_directory, output_directory / "images")
    images = _group_by_image(annotation_file)
    is_train = np.arange(len(images)) >= test_images
    annolist, single_people, groups = [], [], []
    for (image, annotations), is_labelled in zip(images, is_train, strict=True):
        annorects = [_create_annorect(_convert_to_mpii(item), is_labelled) for item in annotations]
        annolist.append(
            {"image": {"name": image["file_name"]}, "annorect": _create_struct_array(annorects)}
        )
        members = np.arange(1, len(annorects) + 1, dtype=np.uint8)[:, None]
        single_people.append(members if len(annorects) == 1 else np.empty((0, 0)))
        groups.append(_create_cell_array([members]).T)
    release = {
        "annolist": _create_struct_array(annolist),
        "img_train": is_train[None].astype(np.uint8),
        "single_person": _create_cell_array(single_people),
    }
    release_directory = output_directory / "mpii_human_pose_v1_u12_2"
    release_directory.mkdir()
    scipy.io.savemat(release_directory / "mpii_human_pose_v1_u12_1.mat", {"RELEASE": release})
    scipy.io.savemat(release_directory / "groups_v12.mat", {"groups": _create_cell_array(groups)})
    return output_directory


def export_mpii_json(annotation_file, output_file):
    """Write HRNet-style JSON. As in HRNet's files, the entries of an image are not adjacent."""
    entries_by_rank = defaultdict(list)
    for image, annotations in _group_by_image(annotation_file):
        for rank, person in enumerate(map(_convert_to_mpii, annotations)):
            entry = {
                "image": image["file_name"],
                "joints": person.keypoints.tolist(),
                "joints_vis": [1] * 16,
                "center": person.position.tolist(),
                "scale": person.scale,
            }
            entries_by_rank[rank].append(entry)
    entries = [entry for rank_entries in entries_by_rank.values() for entry in rank_entries]
    return write_json_file(output_file, entries)
