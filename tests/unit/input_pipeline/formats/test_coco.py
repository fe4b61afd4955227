import json
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from crnet_jax import InputError
from tests.helpers.support import read_coco, write_dataset, write_json_file


@pytest.mark.parametrize(
    ("name", "image_count", "instance_count", "keypoint_count"),
    [
        ("coco/annotations/person_keypoints_train2017.json", 172, 421, 17),
        ("coco/annotations/person_keypoints_val2017.json", 200, 485, 17),
        ("coco_more/person_keypoints_more.json", 2064, 5239, 17),
        ("formats/aic/test_aic.json", 3, 9, 14),
        ("formats/ap10k/test_ap10k.json", 2, 2, 17),
        ("formats/zebra/test_zebra.json", 2, 2, 9),
        ("formats/cvat/tiger_person_keypoints_default.json", 2, 2, 13),
        ("formats/coco_annotator/Plier keypoint.json", 290, 290, 5),
        ("formats/datumaro/annotations/person_keypoints_val.json", 1, 1, 3),
    ],
)
def test_real_files_have_expected_counts(
    real_data, name, image_count, instance_count, keypoint_count
):
    dataset = read_coco(real_data / name)
    assert (len(dataset.images), dataset.instance_count) == (image_count, instance_count)
    assert len(dataset.skeleton) == keypoint_count


@given(st.sets(st.sampled_from(["id", "category_id", "bbox", "area", "iscrowd"])), st.booleans())
def test_optional_fields_do_not_change_the_labels(tmp_path_factory, fields, as_null):
    def strip_fields(content):
        for annotation in content["annotations"]:
            for field in fields:
                if as_null:
                    annotation[field] = None
                else:
                    del annotation[field]

    directory = tmp_path_factory.mktemp("optional")
    complete = read_coco(write_dataset(directory))
    stripped = read_coco(write_dataset(directory, modify_content=strip_fields))
    assert stripped.compute_fingerprint() == complete.compute_fingerprint()
    assert stripped.instance_count == 8
    for image in stripped.images:
        if "bbox" in fields:
            np.testing.assert_array_equal(
                image.boxes[:, 2:], np.ptp(image.labelled_keypoints[..., :2], axis=1)
            )
        expected = 0.53 * image.boxes[:, 2] * image.boxes[:, 3] if "area" in fields else 500
        np.testing.assert_allclose(image.areas, expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(tmp_path, encoding):
    path = write_dataset(tmp_path)
    expected = read_coco(path).compute_fingerprint()
    path.write_text(path.read_text(), encoding=encoding)
    assert read_coco(path).compute_fingerprint() == expected


def test_null_keypoint_is_unlabelled_and_other_categories_are_ignored(tmp_path):
    def add_null_and_car(content):
        content["annotations"][0]["keypoints"][:3] = [None, float("nan"), 2]
        content["categories"].append({"id": 2, "name": "car"})
        content["annotations"].append({"image_id": 1, "category_id": 2, "bbox": [0, 0, 9, 9]})

    image = read_coco(write_dataset(tmp_path, modify_content=add_null_and_car)).images[0]
    assert image.labelled_keypoints[0, 0].tolist() == [0, 0, 0]
    assert len(image.keypoints) == 2 and not image.unlabelled_regions


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda content: content["annotations"][2]["keypoints"].pop(),
            "annotation 3 .* 14 keypoint values",
        ),
        (lambda content: content["annotations"][0].update(image_id=99), "annotation 1 of image 99"),
        (lambda content: content["annotations"][0].update(bbox=[1, 2]), "annotation 1 .* bbox"),
        (lambda content: content["images"][1].update(id=1), "2 images have the id 1"),
        (lambda content: content["images"][1].pop("file_name"), r"file_name.*images\[1\]"),
        (lambda content: content["categories"][0].update(sigmas=[0.1] * 4), "sigmas must be 5 "),
        (lambda content: content["annotations"][0].update(category_id=2), "different keypoints"),
        (
            lambda content: content["annotations"][0].update(keypoints="none"),
            "annotation 1 .* not a list",
        ),
        (lambda content: content["categories"][0].update(flip_idx=[1, 2, 0, 3, 4]), "own inverse"),
        (lambda content: content.pop("images"), "images"),
    ],
)
def test_invalid_annotation_error_names_file_and_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=rf"labels\.json: .*{message}"):
        read_coco(write_dataset(tmp_path, modify_content=change))


def test_truncated_file_error_gives_line_and_column(tmp_path):
    path = write_dataset(tmp_path)
    path.write_text(path.read_text()[:200])
    with pytest.raises(
        InputError, match=r"labels\.json: cannot be read as JSON.*line 1 column \d+"
    ):
        read_coco(path)


@pytest.mark.parametrize(
    "format_name",
    [
        lambda name: f"frames\\{name}",
        lambda name: f"C:\\Users\\Zoë\\export\\frames\\{name}",
        lambda name: f"/home/someone/else/frames/{name}",
        lambda name: unicodedata.normalize("NFD", f"frames/{name}"),
    ],
)
def test_path_and_encoding_variants_give_same_dataset(tmp_path, format_name):
    content = json.loads(write_dataset(tmp_path / "frames").read_text())
    for image in content["images"]:
        name = f"zèbre 写真 {image['file_name']}"
        (tmp_path / "frames" / image["file_name"]).rename(tmp_path / "frames" / name)
        image["file_name"] = f"frames/{name}"
    expected = read_coco(write_json_file(tmp_path / "clean.json", content))

    for image in content["images"]:
        image.update(
            id=str(image["id"]), file_name=format_name(image["file_name"].removeprefix("frames/"))
        )
    for annotation in content["annotations"]:
        annotation["keypoints"] = [float(value) for value in annotation["keypoints"]]
    text = json.dumps(content, ensure_ascii=False, indent=1)
    (tmp_path / "saved.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    saved = read_coco(tmp_path / "saved.json")
    assert saved.compute_fingerprint() == expected.compute_fingerprint()
    assert [(image.file_name, image.file) for image in saved.images] == [
        (image.file_name, image.file) for image in expected.images
    ]


def test_category_flip_idx_and_sigmas_are_read(tmp_path):
    fields = {"flip_idx": [0, 2, 1, 3, 4], "sigmas": [0.1, 0.2, 0.2, 0.3, 0.4]}
    path = write_dataset(
        tmp_path,
        list("12345"),
        modify_content=lambda content: content["categories"][0].update(fields),
    )
    skeleton = read_coco(path).skeleton
    assert (list(skeleton.mirror), list(skeleton.sigmas)) == (fields["flip_idx"], fields["sigmas"])


@pytest.mark.parametrize("value_type", [float, str])
def test_integer_fields_accept_floats_and_strings(tmp_path, value_type):
    def convert_fields(content):
        content["annotations"][0]["iscrowd"] = 1
        for annotation in content["annotations"]:
            for field in ("image_id", "category_id", "iscrowd"):
                annotation[field] = value_type(annotation[field])

    assert read_coco(write_dataset(tmp_path, modify_content=convert_fields)).instance_count == 7
