import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.structures.known_skeletons import COCO
from input_pipeline.formats.registry import DatasetSource, open_dataset
from tests.helpers.exports import export_yolo
from tests.helpers.support import PAWS, read_coco, run_crnet, write_dataset, write_json_file


@pytest.fixture
def export_dataset(tmp_path):
    path = write_dataset(tmp_path / "coco")
    return lambda **options: export_yolo(path, path.parent, tmp_path / "yolo", **options)


def test_yolo_export_of_real_coco_gives_same_keypoints(real_data, tmp_path):
    path = real_data / "coco" / "annotations" / "person_keypoints_val2017.json"
    export_yolo(path, real_data / "coco" / "val2017", tmp_path, "val", flip_idx=list(COCO.mirror))
    yolo = open_dataset(tmp_path, "val")
    expected = {image.file_name: image for image in read_coco(path).images}
    assert yolo.skeleton == COCO and yolo.instance_count == 485 and len(yolo.images) == 200
    for image in yolo.images:
        original = expected[image.file_name]
        np.testing.assert_allclose(image.labelled_keypoints, original.labelled_keypoints, atol=1e-3)
        np.testing.assert_allclose(image.boxes, original.boxes[~original.is_crowd], atol=1e-3)


@pytest.mark.parametrize("dimension_count", [2, 3])
@pytest.mark.parametrize(
    "config",
    [
        {"path": "C:\\datasets\\paws", "train": "images\\train"},
        {"train": "../images/train"},
        {"train": ["list.txt"]},
    ],
)
def test_config_and_encoding_variants_give_same_keypoints(
    export_dataset, tmp_path, dimension_count, config
):
    directory = export_dataset(
        dimension_count=dimension_count, kpt_names={0: PAWS}, flip_idx=[0, 1, 2, 3, 4], **config
    )
    (directory / "list.txt").write_text(
        "".join(f"./images/train/{index}.png\n" for index in range(4))
    )
    for path in [*directory.rglob("*.txt"), directory / "data.yaml"]:
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    yolo = open_dataset(directory, "train")
    coco = read_coco(tmp_path / "coco" / "labels.json")
    assert yolo.skeleton == coco.skeleton
    for image, expected_image in zip(yolo.images, coco.images, strict=True):
        np.testing.assert_allclose(image.keypoints, expected_image.keypoints, atol=1e-3)


@pytest.mark.parametrize("val", ["images/train", "../valid/images"])
def test_val_that_repeats_train_or_is_missing_is_not_a_split(export_dataset, val):
    assert "val" not in DatasetSource(export_dataset(val=val))


def test_score_rejects_image_with_unreadable_size(export_dataset, tmp_path):
    (export_dataset() / "images" / "train" / "1.png").write_text("plain text")
    flags = (
        "--annotations",
        tmp_path / "yolo",
        "--predictions",
        write_json_file(tmp_path / "p.json", []),
    )
    run_crnet("score", *flags, "--split", "train").assert_fails_with("1.png", "not an image")


def test_invalid_lines_and_missing_images_are_reported(export_dataset):
    directory = export_dataset()
    labels = directory / "labels" / "train"
    (labels / "0.txt").write_text((labels / "0.txt").read_text() + "0 0.5 0.5 0.1 0.1\n")
    (labels / "1.txt").write_text("0 40 30 10 10" + " 40 30 2" * 5)
    (labels / "2.txt").write_text((labels / "2.txt").read_text().replace(".", ","))
    (directory / "images" / "train" / "3.png").unlink()
    problems = run_crnet("data", "check", directory)._replace(status=0).json["problems"]
    expected = [
        "3.txt: has labels",
        "0.txt, line 3: has 5",
        "1.txt, line 1: its coord",
        "2.txt, line 1",
    ]
    for fragment in expected:
        assert any(fragment in problem for problem in problems), fragment
    with pytest.raises(InputError, match=r"0\.txt, line 3"):
        open_dataset(directory, "train")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"kpt_shape": None}, "kpt_shape"),
        ({"kpt_shape": [5, 4]}, "2 or 3 numbers"),
        ({"train": "frames"}, "frames does not exist"),
        ({"kpt_names": {0: ["nose"]}}, "1 are named"),
    ],
)
def test_invalid_config_error_names_file_and_cause(export_dataset, config, message):
    with pytest.raises(InputError, match=rf"data\.yaml: .*{message}"):
        open_dataset(export_dataset(**config) / "data.yaml", "train")
