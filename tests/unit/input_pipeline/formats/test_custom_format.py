import csv

import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from input_pipeline.dataset import Dataset
from input_pipeline.formats.base import DatasetFormat
from input_pipeline.formats.instances import ImageInfo, create_annotated_images
from input_pipeline.formats.registry import DATASET_FORMATS, DatasetSource, open_dataset
from tests.helpers.support import run_crnet, write_dataset


class PointsFormat(DatasetFormat):
    """Rows of `file_name,x1,y1,x2,y2`, with one instance per image."""

    @classmethod
    def can_read(cls, path):
        return path.suffix == ".csv"

    def read_split(self, split):
        rows = list(csv.reader(self.path.read_text().splitlines()))
        directory = self.image_directory or self.path.parent
        infos = [ImageInfo(name, name, str(directory / name)) for name, *_ in rows]
        keypoints = np.ones((len(rows), 2, 3))
        keypoints[..., :2] = np.reshape([row[1:] for row in rows], (-1, 2, 2))
        images = create_annotated_images(infos, [1] * len(rows), keypoints)
        return Dataset(str(self.path), images, create_skeleton_from_names(["head", "tail"]))


class PointsDirectoryFormat(DatasetFormat):
    """A directory with one `PointsFormat` file per split."""

    @classmethod
    def can_read(cls, path):
        return (path / "train.csv").is_file()

    def list_splits(self):
        return sorted(file.stem for file in self.path.glob("*.csv"))

    def read_split(self, split):
        return PointsFormat(self.path / f"{split}.csv").read_split(split)


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    """Restores the registry after each test."""
    DATASET_FORMATS.list_names()  # installed plugins register once, so they must precede the copy
    for attribute in ("_plugins", "_plugin_names"):
        monkeypatch.setattr(DATASET_FORMATS, attribute, dict(getattr(DATASET_FORMATS, attribute)))


@pytest.fixture
def csv_file(tmp_path):
    """A CSV file, beside four images and a COCO file of eight instances."""
    write_dataset(tmp_path)
    path = tmp_path / "train.csv"
    path.write_text("0.png,10,20,40,50\n1.png,5,6,25,16\n2.png,7,8,nan,nan\n")
    return path


def test_unregistered_format_is_reported_as_invalid_builtin_format(csv_file):
    with pytest.raises(InputError, match=r"train\.csv: is not a DeepLabCut or Lightning Pose file"):
        open_dataset(csv_file, "train")


def test_open_dataset_reads_registered_format(csv_file):
    DATASET_FORMATS.register("points")(PointsFormat)
    dataset = open_dataset(csv_file, "train")
    assert dataset.skeleton.names == ("head", "tail")
    assert dataset.images[0].keypoints.tolist() == [[[10, 20, 1], [40, 50, 1]]]
    assert dataset.images[1].boxes.tolist() == [[5, 6, 20, 10]]
    assert dataset.images[2].keypoints.tolist() == [[[7, 8, 1], [0, 0, 0]]]
    assert open_dataset(csv_file.with_name("labels.json"), "train").instance_count == 8


def test_data_check_reads_registered_format_with_images_flag(csv_file, tmp_path):
    DATASET_FORMATS.register("points")(PointsFormat)
    (tmp_path / "annotations").mkdir()
    path = tmp_path / "annotations" / "points.csv"
    path.write_text("".join(csv_file.read_text().splitlines(keepends=True)[:2]))
    report = run_crnet("data", "check", path, "--images", tmp_path).json
    assert (report["images"], report["instances"], report["keypoints"]) == (2, 2, 2)
    assert report["problems"] == []


def test_registered_format_precedes_builtin_formats(csv_file, tmp_path):
    (tmp_path / "val.csv").write_text("3.png,10,20,40,50\n")
    assert open_dataset(tmp_path, "train").instance_count == 8
    DATASET_FORMATS.register("points_directory")(PointsDirectoryFormat)
    source = DatasetSource(tmp_path)
    assert [source.open(split).instance_count for split in source.default_splits] == [3, 1]
    with pytest.raises(InputError, match="has no split test; it has train, val"):
        source.open("test")


def test_directory_is_opened_as_its_only_root_file(csv_file, tmp_path):
    @DATASET_FORMATS.register("points")
    class RootedPointsFormat(PointsFormat):
        @classmethod
        def find_root_files(cls, directory):
            return sorted(directory.glob("*.csv"))

    assert open_dataset(tmp_path, "train").source == str(csv_file)
    (tmp_path / "val.csv").touch()
    with pytest.raises(InputError, match=r"pass one of .*train\.csv, .*val\.csv"):
        open_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    ("instance_counts", "keypoint_shape", "boxes", "message"),
    [
        ([1, 1], (2, 5, 3), None, "instance_counts .* 1 images, got 2"),
        ([1], (2, 5, 3), None, r"keypoints must have shape \(1, K, 3\), got \(2, 5, 3\)"),
        ([2], (2, 5, 2), None, r"keypoints must have shape \(2, K, 3\), got \(2, 5, 2\)"),
        ([2], (2, 5, 3), np.ones((1, 4)), r"boxes must have shape \(2, 4\), got \(1, 4\)"),
    ],
)
def test_create_annotated_images_rejects_wrong_shapes(
    instance_counts, keypoint_shape, boxes, message
):
    image_infos = [ImageInfo(1, "0.png", "0.png")]
    with pytest.raises(InputError, match=message):
        create_annotated_images(image_infos, instance_counts, np.ones(keypoint_shape), boxes)
