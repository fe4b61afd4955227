"""Compares the layouts that labelling tools export with a COCO file of the same labels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from crnet_jax import InputError
from crnet_jax.structures.known_skeletons import COCO, WHOLEBODY
from input_pipeline.formats.registry import DatasetSource, open_dataset
from tests.helpers.exports import export_yolo
from tests.helpers.support import PAWS, read_coco, run_crnet, write_dataset, write_json_file


@pytest.fixture
def coco_file(tmp_path):
    return write_dataset(tmp_path / "coco")


@pytest.fixture
def yolo_directory(coco_file, tmp_path):
    return export_yolo(coco_file, coco_file.parent, tmp_path / "yolo")


def write_config(directory, **keys):
    (directory / "data.yaml").write_text(yaml.safe_dump({"kpt_shape": [5, 3], **keys}))


def assert_same_labels(data, coco_file, split="train"):
    dataset = open_dataset(data, split)
    assert not dataset.problems
    for image, expected in zip(dataset.images, read_coco(coco_file).images, strict=True):
        np.testing.assert_allclose(image.keypoints, expected.keypoints, atol=1e-3)


@pytest.mark.parametrize(
    ("key", "split"), [("Train", "train"), ("Validation", "val"), ("default", "train")]
)
@pytest.mark.parametrize("prefix", ["data/", "C:\\export\\data\\", "/home/someone/"])
def test_cvat_subsets_and_list_prefixes_are_resolved(yolo_directory, coco_file, key, split, prefix):
    lines = (f"{prefix}images/train/{index}.png\n" for index in range(4))
    (yolo_directory / f"{key}.txt").write_text("".join(lines))
    write_config(yolo_directory, **{key: f"{key}.txt"})
    assert_same_labels(yolo_directory, coco_file, split)
    assert run_crnet("data", "check", yolo_directory).json["instances"] == 8


def test_yaml_without_splits_is_rejected(yolo_directory):
    write_config(yolo_directory)
    with pytest.raises(InputError, match=r"data\.yaml: specifies no images"):
        DatasetSource(yolo_directory)


def test_labels_beside_images_and_uppercase_suffixes_are_read(yolo_directory, coco_file):
    labels, images = yolo_directory / "labels" / "train", yolo_directory / "images" / "train"
    (labels / "0.txt").rename(images / "0.txt")
    (labels / "1.txt").rename(labels / "1.TXT")
    (labels / "2.txt").rename(images / "2.Txt")
    (images / "README.txt").write_text("4 frames")
    (yolo_directory / "data.yaml").rename(yolo_directory / "DATA.YML")
    assert_same_labels(yolo_directory, coco_file)
    assert DatasetSource(yolo_directory, legacy=True).open("train").instance_count == 2
    (images / "0.png").unlink()
    with pytest.raises(InputError, match=r"0\.txt: has labels"):
        open_dataset(yolo_directory, "train")


def test_directory_without_label_files_is_reported(yolo_directory):
    (yolo_directory / "labels").rename(yolo_directory / "txt")
    assert (
        "none of its 4 images has a label"
        in open_dataset(yolo_directory, "train").problems[0].message
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"node_names": PAWS, "skeleton": [[1, 3], [3, 4]]},
        {"kpt_names": PAWS, "skeleton": [[2, 4], [4, 5]]},
        {"kpt_names": [PAWS], "skeleton": [["left_paw", "neck"], ["neck", "tail"]]},
    ],
)
def test_yolo_keypoint_names_and_limbs_are_read(yolo_directory, keys):
    write_config(yolo_directory, train="images/train", **keys)
    skeleton = open_dataset(yolo_directory, "train").skeleton
    assert (list(skeleton.names), skeleton.limbs) == (PAWS, ((1, 3), (3, 4)))
    assert skeleton.mirror == (0, 2, 1, 3, 4)


def test_coordinates_of_an_invisible_keypoint_are_not_checked(yolo_directory):
    line = "0 0.5 0.5 0.4 0.4 -5 9 0" + " 0.5 0.5 2" * 4
    (yolo_directory / "labels" / "train" / "0.txt").write_text(line)
    keypoints = open_dataset(yolo_directory, "train").images[0].labelled_keypoints
    assert keypoints[0, :, 2].tolist() == [0, 2, 2, 2, 2]


def test_label_studio_yolo_export_is_read(yolo_directory, coco_file, tmp_path):
    export = tmp_path / "export"
    for name in ("images", "labels"):
        shutil.copytree(yolo_directory / name / "train", export / name)
    write_json_file(
        export / "notes.json", {"categories": [{"id": 0, "name": "mouse", "keypoints": PAWS}]}
    )
    assert_same_labels(export, coco_file)
    assert list(open_dataset(export, "train").skeleton.names) == PAWS


def test_label_studio_boxes_without_keypoints_are_masked(tmp_path):
    def separate_boxes(content):
        boxes = [
            {
                "id": 50 + item["id"],
                "image_id": item["image_id"],
                "category_id": 0,
                "bbox": item["bbox"],
            }
            for item in content["annotations"]
        ]
        content["annotations"] = boxes + content["annotations"][1::2]
        content["categories"].append({"id": 0, "name": "mouse"})

    dataset = read_coco(write_dataset(tmp_path, modify_content=separate_boxes))
    assert (
        dataset.instance_count == 4 and "4 boxes have no keypoints" in dataset.problems[0].message
    )
    for image in dataset.images:
        assert image.unlabelled_regions == [[[5, 15, 35, 15, 35, 45, 5, 45]]]


def test_unlisted_category_is_reported_and_keeps_keypoint_names(tmp_path):
    def renumber_category(content):
        content["categories"][0]["id"] = 4

    dataset = read_coco(write_dataset(tmp_path, modify_content=renumber_category))
    assert list(dataset.skeleton.names) == PAWS
    assert "category_id 1, but its categories are 4" in dataset.problems[0].message


def add_wholebody_fields(content):
    counts = {"foot_kpts": 6, "face_kpts": 68, "lefthand_kpts": 21, "righthand_kpts": 21}
    for annotation in content["annotations"]:
        annotation.update({field: [count, 7, 1] * count for field, count in counts.items()})


def test_wholebody_fields_have_sigmas_and_flip_pairs(tmp_path):
    dataset = read_coco(
        write_dataset(tmp_path, list(COCO.names), modify_content=add_wholebody_fields)
    )
    skeleton = dataset.skeleton
    assert skeleton == WHOLEBODY and len(skeleton) == 133
    assert (
        dataset.images[0].labelled_keypoints[0, 17:, 0].tolist() == [6] * 6 + [68] * 68 + [21] * 42
    )
    pairs = {17: 20, 23: 39, 23 + 30: 23 + 30, 23 + 36: 23 + 45, 23 + 41: 23 + 46, 91: 112}
    assert {index: skeleton.mirror[index] for index in pairs} == pairs
    assert [skeleton.sigmas[index] for index in (17, 23, 90, 132)] == [0.068, 0.042, 0.008, 0.031]
    assert dataset.select_body_keypoints(17).skeleton.sigmas == COCO.sigmas


@pytest.mark.parametrize(
    ("name", "directory"),
    [("train.json", "images/train"), ("mice_val.json", "valid/images"), ("val.JSON", "Val2017")],
)
def test_images_are_found_in_the_directory_of_the_split(tmp_path, name, directory):
    (tmp_path / "annotations").mkdir()
    write_dataset(tmp_path / directory).rename(tmp_path / "annotations" / name)
    (split,) = DatasetSource(tmp_path).default_splits
    assert Path(open_dataset(tmp_path, split).images[0].file) == tmp_path / directory / "0.png"
