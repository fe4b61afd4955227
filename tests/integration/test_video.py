"""`crnet predict` on videos. tests/slow/test_long_videos.py has tracking quality and memory."""

import csv
import json

import numpy as np
import pytest

from crnet_jax.video.reader import read_frames
from tests.helpers.clips import generate_crossing_frames, write_clip
from tests.helpers.support import run_crnet


def test_predict_mixes_videos_and_images_and_reports_a_corrupt_video(model, image_paths, tmp_path):
    images = (image for image, _ in generate_crossing_frames())
    video_path = write_clip(tmp_path / "walk.mp4", images)
    (tmp_path / "truncated.mov").write_bytes(video_path.read_bytes()[:5000])
    result = run_crnet("predict", model, tmp_path, image_paths[0], "--out", tmp_path, "--smooth")
    assert result.status == 1
    assert f"could not read {tmp_path / 'truncated.mov'}: " in result.stderr
    report = json.loads(result.stdout)
    assert (report["images"], report["videos"], report["frames"]) == (1, 1, 75)

    entries = json.loads((tmp_path / "poses.json").read_text())
    rows = list(csv.DictReader((tmp_path / "poses.csv").read_text().splitlines()))
    assert len(entries) == len(rows) == report["poses"]
    assert len({e["image_id"] for e in entries}) == len({e.get("frame") for e in entries})
    assert (entries[-1]["frame"], entries[-1]["time"]) == (74, 2.96)
    assert rows[0]["track_id"] == "" and int(rows[-1]["track_id"]) == entries[-1]["track_id"]
    assert float(rows[-1]["left_eye_y"]) == entries[-1]["keypoints"][4]
    (output_path,) = tmp_path.rglob("*.poses.mp4")
    assert [time for time, _ in read_frames(output_path)] == pytest.approx(np.arange(75) / 25)
