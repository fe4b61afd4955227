import itertools
import json
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingTargetConfig
from crnet_jax.methods.base import create_method
from input_pipeline.formats.registry import open_dataset
from input_pipeline.loader import load_batches
from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split
from input_pipeline.transforms.config import BottomUpAugmentationConfig
from input_pipeline.transforms.samples import create_transform
from tests.helpers.exports import export_mpii_release
from tests.helpers.support import ROOT, create_tiny_config, run_crnet, run_python, write_dataset


class DatasetPaths(NamedTuple):
    source: Path
    prepared: Path


def run_prepare(data, output_directory, *flags):
    return run_crnet("data", "prepare", data, "--out", output_directory, *flags)


def load_first_batches(dataset, batch_count=3, worker_count=0):
    transform = create_transform(
        dataset.select_annotated(),
        create_method(create_tiny_config(dataset.skeleton)),
        BottomUpAugmentationConfig(),
        AssociativeEmbeddingTargetConfig(),
    )
    with closing(load_batches(transform, 8, seed=0, worker_count=worker_count)) as stream:
        return list(itertools.islice(stream, batch_count))


def assert_same_dataset(prepared, source, **options):
    for name in ("skeleton", "category_ids", "protocol"):
        assert getattr(prepared, name) == getattr(source, name)
    assert prepared.compute_fingerprint() == source.compute_fingerprint()
    expected = load_first_batches(source, options.get("batch_count", 3))
    jax.tree.map(np.testing.assert_array_equal, load_first_batches(prepared, **options), expected)


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    """An annotation file of 12 images, and the directory of its prepared dataset."""
    directory = tmp_path_factory.mktemp("dataset")
    path = write_dataset(directory / "source", image_count=12)
    assert run_prepare(path, directory / "prepared").json["splits"] == {"whole": 12}
    return DatasetPaths(path, directory / "prepared")


def test_prepared_coco_gives_same_batches_as_source(real_data, tmp_path):
    assert run_prepare(real_data / "coco", tmp_path).json["splits"] == {"train": 172, "val": 200}
    for split, worker_count in ("train", 1), ("val", 0):
        source = open_dataset(real_data / "coco", split)
        assert_same_dataset(
            open_dataset(tmp_path, split), source, batch_count=22, worker_count=worker_count
        )


def test_prepared_mpii_keeps_groups_and_held_out_split(tmp_path):
    write_split(tmp_path, "train", image_count=24, seed=0)
    source = get_annotation_path(tmp_path, "train"), tmp_path / "train"
    release = export_mpii_release(*source, tmp_path / "mpii", test_images=4)
    assert run_prepare(release, tmp_path / "prepared", "--split", "train", "test").json
    assert_same_dataset(open_dataset(tmp_path / "prepared", "val"), open_dataset(release, "val"))


def test_tfds_reads_prepared_dataset_without_tensorflow(small_dataset):
    script = """
import json, sys, tensorflow_datasets as tfds
source = tfds.builder_from_directory(sys.argv[1]).as_data_source("whole")
example = source[5]
keypoints = [instance.tolist() for instance in example["instances"]["keypoints"]]
print(json.dumps([len(source), example["image"].shape, keypoints, "tensorflow" in sys.modules]))
"""
    annotations = json.loads(small_dataset.source.read_text())["annotations"][10:12]
    expected = np.reshape([item["keypoints"] for item in annotations], (2, 5, 3)).tolist()
    result = run_python("-c", script, small_dataset.prepared)
    assert result.json == [12, [60, 80, 3], expected, False]


def test_prepared_dataset_is_read_from_bucket(small_dataset, bucket, tmp_path):
    for path in small_dataset.prepared.iterdir():
        bucket.put_object(f"paws/{path.name}", path.read_bytes())

    def run_with_bucket(*command):
        return run_python("-m", "experiments", "data", *command, "--json", **bucket.environment)

    flags = "--input-size", 64, "--count", 3, "--out"
    remote = run_with_bucket("show", "gs://team/paws/", *flags, tmp_path / "remote")
    local = run_crnet("data", "show", small_dataset.source, *flags, tmp_path / "local")
    expected = [(ROOT / file).read_bytes() for file in local.json["files"]]
    assert [(ROOT / file).read_bytes() for file in remote.json["files"]] == expected
    run_with_bucket("check", "gs://team/other").assert_fails_with("gs://team/other", "data prepare")


def test_killed_prepare_leaves_no_readable_output_and_can_be_rerun(small_dataset, tmp_path):
    script = """
import os, sys
from experiments.cli import main as cli
from input_pipeline.formats import tfds_builder
tfds_builder.write_index = lambda *_: os.kill(os.getpid(), 9)  # once TFDS is done
cli.main(["data", "prepare", sys.argv[1], "--out", sys.argv[2]])
"""
    assert run_python("-c", script, small_dataset.source, tmp_path / "out").status == -9
    assert {path.name for path in tmp_path.iterdir()} == {".out.partial", ".out.lock"}
    (info_file,) = tmp_path.rglob("dataset_info.json")
    run_crnet("data", "check", info_file.parent).assert_fails_with("not a complete output")
    assert run_prepare(small_dataset.source, tmp_path / "out").json
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_prepare_rejects_existing_output_bucket_output_and_corrupt_image(
    small_dataset, bucket, tmp_path, monkeypatch
):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    existing_directory = small_dataset.source.parent
    run_prepare(small_dataset.source, existing_directory).assert_fails_with("already exists")
    run_prepare(small_dataset.source, "gs://team/paws").assert_fails_with("prepare on disk")
    assert not bucket.objects
    path = write_dataset(tmp_path / "source")
    (path.parent / "2.png").write_bytes((path.parent / "2.png").read_bytes()[:-200])
    run_prepare(path, tmp_path / "out").assert_fails_with("2.png", "truncated")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*.array_record-*", "copy or prepare the dataset again"),
        ("crnet.index", "not a complete output"),
    ],
)
@pytest.mark.parametrize("truncated_size", [None, 1000])
def test_incomplete_copy_is_rejected(small_dataset, tmp_path, pattern, message, truncated_size):
    (path,) = shutil.copytree(small_dataset.prepared, tmp_path / "copy").glob(pattern)
    if truncated_size is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:truncated_size])
    run_crnet("data", "check", path.parent).assert_fails_with(path.name, message)


def test_format_version_1_dataset_is_read():
    sample = ROOT / "tests" / "formats" / "v1"
    prepared = open_dataset(sample / "prepared", "train")
    assert_same_dataset(prepared, open_dataset(sample / "labels.json", "train"))
