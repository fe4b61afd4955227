"""MPII: reading the release, its metrics and results files, and the recipe of the CRNet paper."""

import json

import numpy as np
import pytest
import scipy.io

from crnet_jax.evaluation.mpii import GroundTruth, compute_multi_person_scores
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingTargetConfig
from crnet_jax.methods.base import create_method
from crnet_jax.structures.known_skeletons import MPII
from crnet_jax.structures.poses import Poses
from experiments.api import load_recipe
from input_pipeline.evaluators.registry import create_evaluator
from input_pipeline.formats.mpii.results import read_groups, write_groups
from input_pipeline.formats.registry import open_dataset
from input_pipeline.oracle import decode_oracle_poses
from input_pipeline.synthetic.stick_figures import get_annotation_path, write_split
from input_pipeline.transforms.config import BottomUpAugmentationConfig
from input_pipeline.transforms.samples import create_transform
from tests.helpers.exports import export_mpii_json, export_mpii_release
from tests.helpers.support import TINY_FLAGS, create_tiny_config, run_crnet, write_json_file

PART_NAMES = ["head", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]


def run_score(annotations, predictions, *flags):
    return run_crnet("score", "--annotations", annotations, "--predictions", predictions, *flags)


@pytest.fixture(scope="module")
def coco_annotation_path(tmp_path_factory):
    """The COCO annotations of 30 synthetic images, which the tests convert to MPII's formats."""
    directory = tmp_path_factory.mktemp("figures")
    write_split(directory, "train", image_count=30, seed=0)
    return get_annotation_path(directory, "train")


@pytest.fixture(scope="module")
def image_directory(coco_annotation_path):
    return coco_annotation_path.parents[1] / "train"


@pytest.fixture(scope="module")
def release(coco_annotation_path, image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("release")
    return export_mpii_release(coco_annotation_path, image_directory, directory, test_images=6)


def test_top_down_recipe_is_scored_on_the_people_of_each_group(release):
    result = run_crnet("data", "check", release, "--split", "val", "--recipe", "coco_clgs")
    assert json.loads(result.stdout)["ceiling_ap"] > 0.99


def test_multi_person_scores_match_published_values(real_data):
    directory = real_data / "mpii" / "multi"
    report = run_score(
        directory / "mpi_val_groundtruth.mat", directory / "pred_keypoints_mpii_multi.mat"
    ).json
    percentages = [100 * report[name] for name in [*PART_NAMES, "mAP"]]
    expected = [93.82, 90.65, 81.05, 73.68, 76.30, 72.77, 66.93, 79.31]
    assert percentages == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("annotation_name", ["detections_our_format.mat", "valid.h5"])
@pytest.mark.parametrize(("stack_count", "expected"), [(8, 89.09), (2, 87.30)])
def test_pckh_matches_published_values(real_data, annotation_name, stack_count, expected):
    directory = real_data / "mpii" / "single"
    result = run_score(directory / annotation_name, directory / f"bearpaw-hg_s{stack_count}_b1.mat")
    assert 100 * result.json["PCKh"] == pytest.approx(expected, abs=0.01)


def test_real_json_matches_the_keypoints_and_head_sizes_of_the_mat_file(real_data):
    directory = real_data / "mpii"
    actual = open_dataset(directory / "mmpose", "val").images[0]
    expected = open_dataset(directory / "single" / "detections_our_format.mat", "val").images[0]
    np.testing.assert_allclose(actual.keypoints, expected.keypoints, atol=1e-3)
    np.testing.assert_allclose(
        actual.groups[0].head_sizes, expected.groups[0].head_sizes, rtol=1e-5
    )
    assert actual.keypoints[0, 0].tolist() == [803, 710, 2]


def test_duplicate_prediction_is_not_reassigned_to_another_person():
    first, second = np.zeros((2, 16, 2))
    second[8:] = 100  # the leg keypoints of the two people coincide
    duplicates = Poses(np.stack([first, first]), np.array([[0.5] * 16, [0.9] * 16]), np.ones(2))
    ground_truth = GroundTruth(np.stack([first, second]), np.ones(2))
    scores = compute_multi_person_scores([ground_truth], [duplicates])
    assert list(scores.values()) == pytest.approx([0.25] * 8)  # precision 1/2 at recall 1/2


def test_group_without_poses_is_written_so_that_the_toolkit_counts_it(tmp_path):
    path = tmp_path / "results.mat"
    write_groups(path, ["a.jpg"], [Poses(np.empty((0, 16, 2)), *np.empty((2, 0)))])
    assert scipy.io.loadmat(path)["pred"][0, 0]["annorect"].shape == (1, 1)
    assert list(map(len, read_groups(path))) == [0]


def test_release_has_groups_and_single_people(coco_annotation_path, release):
    coco_images = open_dataset(coco_annotation_path, "train").images
    train_split, test_split = open_dataset(release, "train"), open_dataset(release, "test")
    test_names = [sample.image.file_name for sample in create_evaluator(test_split).samples]
    assert test_names == [i.file_name for i in coco_images[:6] if len(i.labelled_keypoints) > 1]
    assert len(train_split.list_training_samples()) == 24 and not test_split.instance_count
    for image, coco_image in zip(train_split.images, coco_images[6:], strict=True):
        np.testing.assert_allclose(image.keypoints[:, 15], coco_image.keypoints[:, 9])  # left wrist
        assert (image.groups[0].row is None) == (len(coco_image.labelled_keypoints) == 1)


def test_people_without_keypoints_are_masked_and_crops_follow_the_scale(
    coco_annotation_path, image_directory, tmp_path
):
    path = export_mpii_json(coco_annotation_path, tmp_path / "train.json")
    person = json.loads(path.read_text())[0]
    x, y = person["center"]
    height = 200 * person["scale"]
    unlabelled = {"image": person["image"], "center": [x + height / 2, y], "scale": height / 400}
    write_json_file(path, [person, unlabelled])
    transform = create_transform(
        open_dataset(path, "train", image_directory),
        create_method(create_tiny_config(MPII, 288)),
        BottomUpAugmentationConfig(rotation=0, scale=(1, 1), shift=0, flip=False),
        AssociativeEmbeddingTargetConfig(),
    )
    rows, columns = np.nonzero(~transform(0, np.random.default_rng(0)).sample.targets.loss_mask)
    # The 72-cell crop spans 1.8 x `height`, so the unlabelled person is 20 cells tall.
    # Its masked box is 0.8 by 1.3 times that.
    assert [columns.min(), columns.max(), rows.min(), rows.max()] == pytest.approx(
        [56 - 8, 56 + 7, 36 - 13, 36 + 12], abs=1
    )


@pytest.mark.parametrize(("layout", "metric"), [("release", "mAP"), ("json", "PCKh")])
def test_oracle_poses_keep_their_score_through_crops_and_the_results_file(
    coco_annotation_path, image_directory, release, tmp_path, layout, metric
):
    data = release
    if layout == "json":
        data = export_mpii_json(coco_annotation_path, tmp_path / "valid.json")
    evaluator = create_evaluator(open_dataset(data, "train", image_directory))
    method = create_method(create_tiny_config(MPII, 192, subpixel="dark"))
    poses = decode_oracle_poses(evaluator.samples, method, AssociativeEmbeddingTargetConfig())
    results_path = tmp_path / "results.mat"
    evaluator.write_results(results_path, evaluator.create_results(poses, 1))
    assert run_score(data, results_path, "--split", "train").json[metric] > 0.95
    if layout == "json":
        ground_truth = [entry["joints"] for entry in json.loads(data.read_text())]
        assert np.median(np.abs(scipy.io.loadmat(results_path)["preds"] - ground_truth)) < 0.1


def test_mpii_recipe_trains_evaluates_and_writes_the_test_results_file(release, tmp_path):
    assert load_recipe("mpii_w32").optimizer.name == "rmsprop"
    paths = "--data", release, "--workdir", tmp_path
    result = run_crnet("train", "mpii_w32", *paths, *TINY_FLAGS, "--steps", 3)
    assert result.json["step"] == 3 and "validation mAP" in result.stderr
    html_path = tmp_path / "report.html"
    report = run_crnet("eval", tmp_path, "--data", release, "--report", html_path).json
    assert "<th>mAP</th>" in html_path.read_text()
    assert set(PART_NAMES) < set(report) and report["mAP"] == result.json["validation_ap"]
    assert report["images"] == len(json.loads((tmp_path / "held_out.json").read_text()))

    command = "eval", tmp_path, "--data", release, "--split", "test"
    results_path = run_crnet(*command, "--threshold", 0).json["results_file"]
    assert results_path.endswith("pred_keypoints_mpii_multi.mat")
    groups = scipy.io.loadmat(results_path, simplify_cells=True)["pred"]
    samples = create_evaluator(open_dataset(release, "test")).samples
    assert [group["image"]["name"] for group in groups] == [s.image.file_name for s in samples]
    (annotation_path,) = release.rglob("mpii_human*.mat")
    run_crnet(*command, "--out", annotation_path).assert_fails_with("not a results file")


def test_only_the_test_split_requires_the_groups_file(
    coco_annotation_path, image_directory, release, tmp_path
):
    export_mpii_release(coco_annotation_path, image_directory, tmp_path, test_images=6)
    next(tmp_path.rglob("groups_v12.mat")).unlink()
    expected = open_dataset(release, "train").compute_fingerprint()
    assert open_dataset(tmp_path, "train").compute_fingerprint() == expected
    result = run_crnet("data", "check", tmp_path, "--split", "test")
    result.assert_fails_with("groups_v12.mat", "the test split consists of its groups")


def test_invalid_mat_file_error_names_file_and_cause(release, tmp_path):
    (annotation_path,) = release.rglob("mpii_human*.mat")
    run_score(release, annotation_path).assert_fails_with(annotation_path, "need pred")
    scipy.io.savemat(tmp_path / "one.mat", {"pred": {"annorect": []}})
    run_score(release, tmp_path / "one.mat").assert_fails_with("one.mat", "has 1 entries")
    (tmp_path / "truncated.mat").write_bytes(annotation_path.read_bytes()[:5000])
    result = run_crnet("data", "check", tmp_path / "truncated.mat")
    result.assert_fails_with("truncated.mat", "cannot be read")
