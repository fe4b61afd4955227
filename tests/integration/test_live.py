"""Live input, from a stream on the loopback interface and from a mock camera."""

import itertools
import json
import socket
import threading
import traceback
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler

import cv2
import numpy as np
import pytest

import crnet_jax
from crnet_jax.video import live
from crnet_jax.video.reader import read_frames
from tests.helpers.clips import generate_crossing_frames, write_clip
from tests.helpers.loopback import serve_http
from tests.helpers.support import run_crnet

TIMEOUT_SECONDS = 60
IMAGES = [image for image, _ in generate_crossing_frames(40)][:8]


@contextmanager
def serve_stream(images):
    """Send the iterable `images` as Motion JPEG, as an IP camera does, and yield the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
            self.end_headers()
            with suppress(ConnectionError):
                for image in images:
                    content = cv2.imencode(".jpg", image[..., ::-1])[1].tobytes()
                    header = f"Content-Type: image/jpeg\r\nContent-Length: {len(content)}"
                    self.wfile.write(f"--frame\r\n{header}\r\n\r\n".encode() + content + b"\r\n")

    with serve_http(Handler) as url:
        yield url.replace("://", "://user:secret@") + "/video?token=secret"


@pytest.fixture
def camera(monkeypatch):
    """Replace OpenCV's camera with one that repeats an image, and return its release event."""
    is_released = threading.Event()

    class Capture:
        def __init__(self, index):
            self.isOpened = lambda: index == 0
            self.release = is_released.set

        def read(self):
            is_released.wait(0.01)
            return True, IMAGES[0][..., ::-1].copy()

    monkeypatch.setattr(cv2, "VideoCapture", Capture)
    return is_released


def test_slow_consumer_gets_the_newest_frame(monkeypatch):
    is_consumer_busy, is_received = threading.Event(), threading.Event()
    read_stream = live._read_stream

    def read_and_signal(source):
        yield from read_stream(source)
        is_received.set()

    def generate_images():
        for index in range(100):
            if index == 50:
                is_consumer_busy.wait(TIMEOUT_SECONDS)
            yield np.full((64, 64, 3), 2 * index, np.uint8)

    monkeypatch.setattr(live, "_read_stream", read_and_signal)
    with serve_stream(generate_images()) as url:
        frames = live.read_live_frames(live.LiveSource(url))
        first = next(frames)
        is_consumer_busy.set()
        assert is_received.wait(TIMEOUT_SECONDS)
        (last,) = frames
    assert first.frame_index < 50 and last.frame_index == 99 and last.time > first.time
    assert last.image.mean() == pytest.approx(198, abs=2)


def test_predict_writes_a_stream_without_its_credentials(model, tmp_path):
    with serve_stream(IMAGES) as url:
        result = run_crnet("predict", model, url, "--out", tmp_path)
        rerun = run_crnet("predict", model, url, "--out", tmp_path)
    entries = json.loads((tmp_path / "poses.json").read_text())
    assert (entries[-1]["frame"], entries[-1]["file_name"]) == (7, str(live.LiveSource(url)))
    expected = crnet_jax.load(model)(IMAGES[7]).keypoints[0]
    actual = np.reshape([entry["keypoints"] for entry in entries[-2:]], (2, -1, 3))[..., :2]
    assert np.median(np.abs(actual - expected), axis=(1, 2)).min() < 1
    (drawing_path,) = tmp_path.glob("http-127.0.0.1-*.poses.mp4")
    assert len(list(read_frames(drawing_path))) == result.json["frames"]
    assert "secret" not in result.stdout + result.stderr + (tmp_path / "poses.csv").read_text()
    rerun.assert_fails_with("already exists; a live source needs another --out")


def test_h264_stream_can_be_joined_between_keyframes(tmp_path):
    def set_keyframe_interval(stream):
        stream.codec_context.gop_size = 10

    images = [np.roll(IMAGES[0], index, axis=1) for index in range(40)]
    path = write_clip(tmp_path / "clip.ts", images, prepare=set_keyframe_interval)

    def send_without_start(listener):
        with listener.accept()[0] as connection:
            connection.sendall(path.read_bytes()[10 * 188 :])  # 188 bytes are one MPEG-TS packet

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=send_without_start, args=[listener], daemon=True).start()
        source = live.LiveSource(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        *_, last = live.read_live_frames(source)
    *_, (_, expected) = read_frames(path)
    assert last.frame_index < 39
    np.testing.assert_array_equal(last.image, expected)


def test_stalled_stream_times_out(monkeypatch):
    is_finished = threading.Event()

    def generate_images():
        yield from IMAGES * 5
        is_finished.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(live, "_TIMEOUT_SECONDS", 2)
    with serve_stream(generate_images()) as url:
        with pytest.raises(crnet_jax.InputError, match="no data for 2 seconds"):
            list(live.read_live_frames(live.LiveSource(url)))
        is_finished.set()


def test_recording_and_missing_stream_are_errors(model, server, tmp_path):
    clip_path = write_clip(tmp_path / "clip.mp4", IMAGES, movflags="faststart")
    server.files["/clip.mp4"] = clip_path.read_bytes()
    estimator = crnet_jax.load(model)
    for name, cause in {"clip.mp4": "is a recording", "secret": "404"}.items():
        with pytest.raises(crnet_jax.InputError, match=cause) as error:
            next(estimator.video(f"{server.url}/{name}"))
        assert "/secret" not in "".join(traceback.format_exception(error.value))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["file:///clip.mp4"], "scheme must be one of"),
        (["rtsp://user:secret/1@127.0.0.1/"], "percent-encoded"),
        (["100"], "camera index must be in"),
        (["0", "photo.jpg"], "must be the only input"),
        (["0", "--format", "dlc"], "need a video file"),
    ],
)
def test_invalid_live_input_is_rejected(model, tmp_path, arguments, message):
    result = run_crnet("predict", model, *arguments, "--out", tmp_path)
    result.assert_fails_with(message)
    assert "secret" not in result.stderr


def test_camera_gives_rgb_frames_and_is_released(model, camera):
    estimator = crnet_jax.load(model)
    *_, frame = itertools.islice(estimator.video(0), 3)
    np.testing.assert_array_equal(frame.image, IMAGES[0])
    assert sorted(frame.poses.track_ids) == [1, 2]
    assert camera.wait(TIMEOUT_SECONDS)
    with pytest.raises(crnet_jax.InputError, match="camera 1: cannot be opened"):
        next(estimator.video(1))


def test_ctrl_c_ends_a_camera_run_successfully(model, camera, monkeypatch, tmp_path):
    remaining_drawings = [IMAGES[0]] * 2

    def draw_or_interrupt(frame):
        if not remaining_drawings:
            raise KeyboardInterrupt
        return remaining_drawings.pop()

    monkeypatch.setattr(crnet_jax.Frame, "draw", draw_or_interrupt)
    report = run_crnet("predict", model, 0, "--out", tmp_path).json
    assert (report["frames"], report["poses"]) == (3, 6)
    assert len(list(read_frames(tmp_path / "camera-0.poses.mp4"))) == 2
