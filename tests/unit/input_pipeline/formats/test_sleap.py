import sys

import numpy as np
import pytest
from PIL import Image

from crnet_jax import InputError
from input_pipeline.dataset import read_pixels
from input_pipeline.formats.registry import open_dataset
from tests.helpers.clips import write_clip
from tests.helpers.support import run_crnet

sleap_io = pytest.importorskip("sleap_io")

POINTS = np.array([[5.5, 6], [15, 16], [np.nan, np.nan]])
FRAME_COLORS = [(10 * index, 100, 200) for index in range(20)]


def create_labels(video):
    """Frames 3 and 17 have labels. Frame 17 also has two predictions, and frame 5 only one."""
    skeleton = sleap_io.Skeleton(["a", "b", "c"], edges=[("a", "c")], symmetries=[("a", "b")])

    def create_prediction(offset):
        return sleap_io.PredictedInstance.from_numpy(POINTS + offset, skeleton, score=0.9)

    instances = {
        17: [sleap_io.Instance.from_numpy(POINTS, skeleton), *map(create_prediction, (0.5, 14))],
        5: [create_prediction(0)],
        3: [sleap_io.Instance.from_numpy(POINTS + 1, skeleton)],
    }
    return sleap_io.Labels([sleap_io.LabeledFrame(video, *item) for item in instances.items()])


def write_video(path):
    path.parent.mkdir(exist_ok=True)
    return write_clip(path, (np.full((32, 48, 3), color, np.uint8) for color in FRAME_COLORS))


def assert_has_labelled_frames(dataset):
    colors = [read_pixels(image)[0, 0] for image in dataset.images]
    np.testing.assert_allclose(colors, [FRAME_COLORS[3], FRAME_COLORS[17]], atol=4)
    assert dataset.instance_count == 2


def test_video_from_another_machine_is_found_and_predictions_are_not_labels(tmp_path):
    write_video(tmp_path / "videos" / "clip.mp4")
    video = sleap_io.Video("D:\\lab\\raw\\clip.mp4", open_backend=False)
    create_labels(video).save(str(tmp_path / "labels.slp"))
    dataset = open_dataset(tmp_path, "train")
    assert_has_labelled_frames(dataset)
    assert (dataset.skeleton.limbs, dataset.skeleton.mirror) == (((0, 2),), (1, 0, 2))
    image = dataset.images[1]
    assert image.labelled_keypoints.tolist() == [[[5.5, 6, 2], [15, 16, 2], [0, 0, 0]]]
    assert image.unlabelled_regions == [[[19.5, 20, 29, 20, 29, 30, 19.5, 30]]]
    assert "3 predicted instances are not labels" in dataset.notes[0]


def test_embedded_frames_need_no_video(tmp_path):
    video_path = write_video(tmp_path / "clip.mp4")
    labels = create_labels(sleap_io.load_video(str(video_path)))
    labels.save(str(tmp_path / "labels.pkg.slp"), embed="user")
    video_path.unlink()
    assert_has_labelled_frames(open_dataset(tmp_path / "labels.pkg.slp", "train"))


def test_image_sequence_is_read_in_place(tmp_path):
    for index, color in enumerate(FRAME_COLORS):
        Image.new("RGB", (48, 32), color).save(tmp_path / f"{index:02}.png")
    video = sleap_io.load_video(sorted(map(str, tmp_path.iterdir())))
    create_labels(video).save(str(tmp_path / "labels.slp"))
    dataset = open_dataset(tmp_path / "labels.slp", "train")
    assert_has_labelled_frames(dataset)
    assert dataset.images[0].file == str(tmp_path / "03.png")


def test_missing_video_is_named_and_found_with_images_flag(tmp_path):
    path = tmp_path / "project" / "labels.slp"
    path.parent.mkdir()
    create_labels(sleap_io.Video("/old/clip.mp4", open_backend=False)).save(str(path))
    result = run_crnet("data", "check", path)
    assert result.status == 1 and "clip.mp4: No such file" in result.stdout
    directory = write_video(tmp_path / "elsewhere" / "clip.mp4").parent
    assert_has_labelled_frames(open_dataset(path, "train", directory))


def test_unreadable_inputs_are_rejected(tmp_path, monkeypatch):
    (tmp_path / "clip.mp4").write_text("not a video")
    path = tmp_path / "labels.slp"
    create_labels(sleap_io.Video("clip.mp4", open_backend=False)).save(str(path))
    with pytest.raises(InputError, match=r"clip\.mp4: cannot decode the labelled frame 3"):
        open_dataset(path, "train")
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"labels\.slp: cannot be read as a SLEAP file"):
        open_dataset(path, "train")
    monkeypatch.setitem(sys.modules, "sleap_io", None)
    with pytest.raises(InputError, match="pip install sleap-io"):
        open_dataset(path, "train")


def test_real_files(real_data):
    directory = real_data / "animals" / "sleap"
    report = run_crnet("data", "check", directory / "centered_pair.slp").json
    assert (report["images"], report["instances"], report["keypoints"]) == (70, 140, 24)
    with pytest.raises(InputError, match="has no labelled instances"):
        open_dataset(directory / "clip.predictions.slp", "train")
