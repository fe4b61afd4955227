import json
from pathlib import Path

import pytest

from crnet_jax import InputError
from input_pipeline.formats.registry import DatasetSource, open_dataset
from input_pipeline.holdout import split_holdout
from tests.helpers.exports import export_yolo
from tests.helpers.support import write_dataset, write_json_file

MPII_ENTRIES = [{"image": "0.png", "center": [40, 30], "scale": 0.2, "joints": [[9, 9]] * 16}]


@pytest.mark.parametrize(
    ("file", "split", "image_directory"),
    [
        ("annotations/person_keypoints_val2017.json", "val", "val2017"),
        ("annotations/person_keypoints_train.json", "train", "images/train"),
        ("annotations/person_keypoints_Validation.json", "val", "images/Validation"),
        ("annotations/person_keypoints_default.json", "train", "images/default"),
        ("annotations/image_info_test-dev2017.json", "test-dev", "test2017"),
        ("annotations/ap10k-val-split1.json", "val", "data"),
        ("json/crowdpose_trainval.json", "trainval", "images"),
        ("valid/_annotations.coco.json", "val", "valid"),
        ("export.json", "train", "."),
    ],
)
def test_annotations_and_images_are_found_in_standard_layouts(
    tmp_path, file, split, image_directory
):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    path = write_dataset(tmp_path / image_directory).rename(tmp_path / file)
    for dataset in open_dataset(tmp_path, split), open_dataset(path, "any name"):
        assert [Path(image.file) for image in dataset.images] == sorted(
            (tmp_path / image_directory).glob("*.png")
        )


def test_workdirs_and_results_files_are_not_read_as_annotations(tmp_path):
    path = write_dataset(tmp_path)
    (tmp_path / "train_1").mkdir()
    write_json_file(tmp_path / "train_1" / "run.json", {})
    write_json_file(tmp_path / "results_val.json", [{"image_id": 1}])
    assert open_dataset(tmp_path, "train").source == str(path)

    write_json_file(tmp_path / "older.json", {})
    with pytest.raises(InputError, match=r"pass one of .*labels\.json, .*older\.json"):
        open_dataset(tmp_path, "train")


def test_missing_val_split_falls_back_to_held_out_split(tmp_path):
    write_dataset(tmp_path / "train", image_count=20)
    held_out = split_holdout(open_dataset(tmp_path, "train"))[1]
    assert open_dataset(tmp_path, "val").compute_fingerprint() == held_out.compute_fingerprint()
    with pytest.raises(InputError, match="has no split test; it has train"):
        open_dataset(tmp_path, "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_json_list_is_read_as_mpii_in_any_encoding(tmp_path, encoding):
    path = tmp_path / "labels.json"
    path.write_text("\r\n  " + json.dumps(MPII_ENTRIES), encoding=encoding)
    assert open_dataset(path, "train").protocol == "mpii-single"


def test_splits_of_one_directory_may_differ_in_format(tmp_path):
    write_dataset(tmp_path).rename(tmp_path / "train.json")
    write_json_file(tmp_path / "val.json", MPII_ENTRIES)
    protocols = [open_dataset(tmp_path, split).protocol for split in ("train", "val")]
    assert protocols == ["coco", "mpii-single"]


def test_only_requested_split_is_parsed_and_only_once(tmp_path, monkeypatch):
    write_dataset(tmp_path).rename(tmp_path / "val.json")
    (tmp_path / "train.json").write_text("{invalid")
    documents = []
    parse_json = json.loads

    def record_document(document, **options):
        documents.append(document)
        return parse_json(document, **options)

    monkeypatch.setattr(json, "loads", record_document)
    source = DatasetSource(tmp_path)
    assert source.default_splits == ["train", "val"]
    assert not documents
    assert source.open("val").instance_count == 8
    assert documents == [(tmp_path / "val.json").read_bytes()]


def test_root_files_of_two_formats_are_ambiguous(tmp_path):
    path = write_dataset(tmp_path / "coco")
    directory = export_yolo(path, path.parent, tmp_path / "data")
    (directory / "mpii_human_pose_v1_u12_1.mat").touch()
    with pytest.raises(InputError, match=r"pass one of .*data\.yaml, .*u12_1\.mat"):
        DatasetSource(directory)
