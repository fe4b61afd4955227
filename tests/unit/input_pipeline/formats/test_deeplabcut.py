import json

import numpy as np
import pytest
from PIL import Image

from crnet_jax import InputError
from input_pipeline.formats.registry import open_dataset
from tests.helpers.support import run_crnet, write_dataset

HEADER = "scorer,me,me,me,me\nbodyparts,leftear,leftear,rightear,rightear\ncoords,x,y,x,y\n"
CLEAN = HEADER + "labeled-data/day1/a.png,1.5,2,3,4.25\nlabeled-data/day1/b.png,,,7,8\n"
EXPECTED = [[[[1.5, 2, 2], [3, 4.25, 2]]], [[[0, 0, 0], [7, 8, 2]]]]


def write_labels(project, content=CLEAN, directory_name="day1", file_name="CollectedData_me.csv"):
    directory = project / "labeled-data" / directory_name
    directory.mkdir(parents=True, exist_ok=True)
    for name in ("a.png", "b.png"):
        Image.new("RGB", (20, 10)).save(directory / name)
    (directory / file_name).write_text(content, newline="")
    return directory / file_name


def list_keypoints(dataset):
    return [image.keypoints.tolist() for image in dataset.images]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("1.5", "1,5").replace("4.25", "4,25"),
        "sep=,\n" + CLEAN.replace("\n", ",,\n") + ",,,,,,\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace("labeled-data/day1/", "C:\\lab\\labeled-data\\old_name\\"),
        CLEAN.replace("/", ",")
        .replace("r,me", "r,,,me")
        .replace("s,l", "s,,,l")
        .replace("s,x", "s,,,x"),
        CLEAN.replace(",,,", ",NaN,NaN,"),
    ],
    ids=["clean", "bom", "semicolons", "padded", "tabs", "windows", "three path columns", "nan"],
)
def test_saved_forms_give_same_labels(tmp_path, content):
    path = write_labels(tmp_path, content)
    for data in (tmp_path, path, path.parent):
        dataset = open_dataset(data, "train")
        assert list_keypoints(dataset) == EXPECTED
        assert [image.file for image in dataset.images] == [
            str(path.with_name(f"{name}.png")) for name in "ab"
        ]
        assert dataset.skeleton.names == ("leftear", "rightear") and dataset.skeleton.mirror == (
            1,
            0,
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("4.25", "four"), "line 4: expected a coordinate, got 'four'"),
        (CLEAN.replace("7,8", "7"), "line 5: rightear has only one of x and y"),
        (CLEAN.replace("1.5", "1,5"), "line 4: has more values than the header"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), "line 4: '4.25' is ambiguous"),
        (CLEAN + "labeled-data/day1/a.png,9,9,9,9\n", "a.png has two different rows"),
        (CLEAN.replace("rightear", "leftear"), "two x columns for leftear"),
        (HEADER, "lists no images"),
        ("frame,x,y\n0,1,2\n", "no header row `coords`"),
    ],
)
def test_invalid_file_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=f"CollectedData_me.csv.*{message}"):
        open_dataset(write_labels(tmp_path, content), "train")


def test_predictions_are_never_read_as_labels(tmp_path):
    write_labels(tmp_path)
    content = (
        "scorer,n,n,n\nbodyparts,leftear,leftear,leftear\ncoords,x,y,likelihood\nc.png,1,2,1\n"
    )
    path = write_labels(tmp_path, content, file_name="machinelabels-iter0.csv")
    assert list_keypoints(open_dataset(tmp_path, "train")) == EXPECTED
    with pytest.raises(InputError, match="a model's predictions"):
        open_dataset(path, "train")


def test_project_merges_directories_by_body_part_name(tmp_path):
    write_labels(tmp_path)
    write_labels(tmp_path, CLEAN.replace("leftear", "tail"), "day2")
    write_labels(tmp_path, HEADER, "day2", "CollectedData_other.csv")
    config = "scorer: me\nbodyparts: [leftear]\nskeleton: [[tail, rightear], [objectA, tail]]\n"
    (tmp_path / "config.yaml").write_text(config)
    dataset = open_dataset(tmp_path / "config.yaml", "train")
    assert dataset.skeleton.names == ("leftear", "rightear", "tail")
    assert dataset.skeleton.limbs == ((2, 1),)
    assert dataset.images[2].file_name == "labeled-data/day2/a.png"
    assert dataset.images[2].keypoints.tolist() == [[[0, 0, 0], [3, 4.25, 2], [1.5, 2, 2]]]


def test_directory_with_only_h5_labels_is_rejected(tmp_path):
    write_labels(tmp_path)
    write_labels(tmp_path, directory_name="day2", file_name="CollectedData_me.h5")
    with pytest.raises(InputError, match=r"day2: has labels only in an \.h5 file"):
        open_dataset(tmp_path, "train")


def test_coco_export_in_project_takes_precedence(tmp_path):
    write_labels(tmp_path)
    write_dataset(tmp_path)
    assert open_dataset(tmp_path, "train").instance_count == 8


@pytest.mark.parametrize(
    ("name", "expected_counts"),
    [
        ("openfield", (116, 116, 4)),
        ("mirror_mouse", (90, 90, 17)),
        ("dlc_variants", (4, 5, 3)),
    ],
)
def test_counts_of_real_projects(real_data, name, expected_counts):
    result = run_crnet("data", "check", real_data / "animals" / name)
    report = json.loads(result.stdout)  # dlc_variants has a keypoint outside its image
    assert (report["images"], report["instances"], report["keypoints"]) == expected_counts


@pytest.mark.parametrize("version", ["", "_v2"])
@pytest.mark.parametrize(
    ("layout", "instance_counts"),
    [("dlc", [1, 1, 0, 1]), ("madlc", [2, 2, 0, 1]), ("maudlc", [2, 2, 0, 1])],
)
def test_each_real_layout(real_data, layout, instance_counts, version):
    directory = real_data / "animals" / "dlc_variants" / "labeled-data" / "video"
    dataset = open_dataset(directory / f"{layout}_testdata{version}.csv", "train")
    assert [len(image.keypoints) for image in dataset.images] == instance_counts
    np.testing.assert_array_equal(
        dataset.images[1].keypoints[0], [[12, 13, 2], [0, 0, 0], [15, 16, 2]]
    )
    assert any("unique body parts D, E" in note for note in dataset.notes) == (layout == "maudlc")
