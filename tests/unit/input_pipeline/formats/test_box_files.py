from pathlib import Path

import pytest

from crnet_jax import InputError
from input_pipeline.formats.box_files import BoxFileReader
from tests.helpers.support import read_coco, write_dataset, write_json_file


def create_entry(left=1, **fields):
    return {"bbox": [left, 2, 30, 40], "score": 0.5, "category_id": 1, **fields}


def get_left_edges(boxes):
    return [image_boxes[:, 0].tolist() for image_boxes in boxes]


def test_boxes_are_matched_by_id_and_category(tmp_path):
    images = read_coco(write_dataset(tmp_path, image_count=3)).images
    entries = [
        create_entry(image_id=3),
        create_entry(5, image_id="3"),
        create_entry(image_id=99),
        create_entry(7, image_id=1),
    ]
    file = write_json_file(
        tmp_path / "boxes.json", [*entries, create_entry(image_id=2, category_id=18)]
    )
    boxes = BoxFileReader(file, [1]).get_image_boxes(images)
    assert get_left_edges(boxes) == [[7], [], [1, 5]]
    assert boxes[0].tolist() == [[7, 2, 37, 42, 0.5]]


def test_annotation_file_boxes_are_matched_by_file_name(tmp_path):
    def mark_crowd(content):
        content["annotations"][0]["iscrowd"] = 1

    file = write_dataset(tmp_path, modify_content=mark_crowd)
    paths = [tmp_path / "1.png", tmp_path / "other.png", tmp_path / "0.png"]
    assert get_left_edges(BoxFileReader(file, [1]).get_file_boxes(paths)) == [[5, 45], [], [45]]


def test_files_are_matched_by_name_and_only_coco_names_imply_ids(tmp_path):
    entries = [
        create_entry(1, file_name="a\\x.jpg"),
        create_entry(2, file_name="./b/x.jpg", image_id=7),
    ]
    file = write_json_file(tmp_path / "boxes.json", [*entries, create_entry(3, image_id=7)])
    names = ["p/b/x.jpg", "p/a/x.jpg", "7.jpg", "000000000007.jpg"]
    boxes = BoxFileReader(file, [1]).get_file_boxes(list(map(Path, names)))
    assert get_left_edges(boxes) == [[2], [1], [], [3]]


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ([create_entry(file_name="x.jpg")], "several files have that name"),
        ([create_entry(image_id=1)], "no box for any of these images"),
        ([create_entry(image_id=1, category_id=0)], "no box of category 1, only of 0"),
        ([create_entry()], "entry 0 has neither"),
        ([{"image_id": 1, "keypoints": []}], "bbox"),
        (
            [create_entry(file_name="a/x.jpg", bbox=[9, 9, -3, 5])],
            "x.jpg, a box has a negative",
        ),
        ([create_entry(file_name="a/x.jpg", bbox=[0.1, 0.1, 0.5, 0.8])], "in pixels"),
        ([create_entry(file_name="a/x.jpg", score=97)], r"score of a box must be in \[0, 1\]"),
    ],
)
def test_invalid_box_file_error_names_file_and_cause(tmp_path, entries, cause):
    file = write_json_file(tmp_path / "boxes.json", entries)
    with pytest.raises(InputError, match=f"boxes.json: .*{cause}"):
        BoxFileReader(file, [1]).get_file_boxes([Path("a/x.jpg"), Path("b/x.jpg")])
