"""`crnet predict --format dlc slp`, as read by movement and sleap-io."""

import itertools
import json
from fractions import Fraction

import numpy as np
import pytest

from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.video.reader import read_frames
from input_pipeline.dataset import read_pixels
from input_pipeline.formats.registry import open_dataset
from tests.helpers.clips import generate_crossing_frames, write_clip
from tests.helpers.support import run_crnet

sleap_io = pytest.importorskip("sleap_io")

GAP_LENGTH = 4  # at 2 frames a second, longer than the default max_gap


def write_video(path, **options):
    """Two figures in frames 0, 1, 6 and 7, and none in the other five."""
    images = [image for image, _ in itertools.islice(generate_crossing_frames(), 4)]
    blank = np.full_like(images[0], np.median(images[0]))
    return write_clip(path, [*images[:2], *[blank] * GAP_LENGTH, *images[2:], blank], 2, **options)


def read_expected_points(directory):
    """Return the entries of poses.json as (frames, tracks, K, 3)."""
    entries = json.loads((directory / "poses.json").read_text())
    points = np.full((9, max(entry["track_id"] for entry in entries), 17, 3), np.nan)
    for entry in entries:
        points[entry["frame"], entry["track_id"] - 1] = np.reshape(entry["keypoints"], (17, 3))
    return points


def predict_tracks(model, video, *flags):
    flags = "--out", video.parent / "out", "--no-draw", *flags
    return run_crnet("predict", model, video, "--format", "coco", "dlc", "slp", *flags)


@pytest.mark.parametrize("instance_count", [1, 2])
def test_movement_and_sleap_io_load_tracks(model, tmp_path, instance_count):
    movement_io = pytest.importorskip("movement.io")
    video, directory = write_video(tmp_path / "clip.mp4"), tmp_path / "out"
    assert predict_tracks(model, video, "--max-instances", instance_count).json["frames"] == 9
    assert not (directory / "poses.csv").exists()
    expected = read_expected_points(directory)
    is_present = ~np.isnan(expected).any(axis=(2, 3))
    assert is_present.T.tolist() == [[1, 1, 0, 0, 0, 0, 1, 1, 0]] * instance_count

    labels = sleap_io.load_slp(str(directory / "clip.mp4.slp"))
    np.testing.assert_allclose(labels.numpy(return_confidence=True), expected, atol=1e-3)
    assert labels.skeleton.node_names == list(COCO.names)
    assert labels.video[0].shape == (256, 384, 3)

    for software, name in {"DeepLabCut": "clip.mp4.dlc.csv", "SLEAP": "clip.mp4.slp"}.items():
        dataset = movement_io.load_dataset(directory / name, source_software=software)
        time, space, keypoint, individual = dataset.position.dims
        positions = dataset.position.transpose(time, individual, keypoint, space)
        np.testing.assert_allclose(positions, expected[: len(positions), ..., :2], atol=1e-3)
        assert len(positions) >= (9 if software == "DeepLabCut" else 8)
        assert dataset[keypoint].values.tolist() == list(COCO.names)
        if instance_count == 2:
            assert dataset[individual].values.tolist() == ["individual1", "individual2"]


def test_corrected_predictions_are_labels_and_are_never_overwritten(model, tmp_path):
    video, path = write_video(tmp_path / "clip.mp4"), tmp_path / "out" / "clip.mp4.slp"
    for _ in range(2):  # an unedited output is replaced
        assert predict_tracks(model, video).json
    labels = sleap_io.load_slp(str(path))
    assert len(labels.tracks) == 4  # without a known count, ids expire in the gap
    prediction = labels[6].instances[0]
    points = prediction.numpy() + 2
    labels[6].instances.append(
        sleap_io.Instance.from_numpy(points, labels.skeleton, from_predicted=prediction)
    )
    labels.save(str(path))
    content = path.read_bytes()

    (image,) = open_dataset(path, "train").images
    np.testing.assert_allclose(image.labelled_keypoints[..., :2], [points])
    assert len(image.unlabelled_regions) == 1
    expected_pixels = list(read_frames(video))[6][1]
    assert np.abs(read_pixels(image).astype(int) - expected_pixels).mean() < 2
    predict_tracks(model, video).assert_fails_with("clip.mp4.slp: already exists")
    assert path.read_bytes() == content


def test_coordinates_are_in_stored_pixels_of_anamorphic_video(model, tmp_path):
    def set_pixel_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(9, 8)

    assert predict_tracks(
        model, write_video(tmp_path / "clip.mp4", prepare=set_pixel_aspect_ratio)
    ).json
    expected = (read_expected_points(tmp_path / "out")[..., :2] + 0.5) / [9 / 8, 1] - 0.5
    actual = sleap_io.load_slp(str(tmp_path / "out" / "clip.mp4.slp")).numpy()
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_frames_before_track_limit_are_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.reporting.track_files.MAX_TRACK_COUNT", 3)
    result = predict_tracks(model, write_video(tmp_path / "clip.mp4"))
    assert result.status == 1 and "frame 6 exceeds the limit of 3 tracks" in result.stderr
    assert len((tmp_path / "out" / "clip.mp4.dlc.csv").read_text().splitlines()) == 4 + 6


def test_images_need_a_format_that_holds_them(model, image_paths, tmp_path):
    result = run_crnet("predict", model, image_paths[0], "--out", tmp_path, "--format", "dlc")
    result.assert_fails_with("--format dlc is for videos")
