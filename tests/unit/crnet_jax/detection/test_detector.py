"""Loading a detector and running it in an estimator, with a tiny random DETR."""

import itertools
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub.errors import RemoteEntryNotFoundError

import crnet_jax
from crnet_jax import InputError
from crnet_jax.detection import detr
from crnet_jax.detection.detector import Detector
from crnet_jax.detection.transformers_backend import TransformersBackend
from crnet_jax.models.interface import PoseArrays
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.threads import get_cpu_count
from tests.helpers.clips import generate_crossing_frames, write_clip
from tests.helpers.detr_models import detect_with_transformers, generate_image, save_detr
from tests.helpers.support import run_python, write_json_file
from tests.helpers.transformers_models import torch

# The checkpoint resizes none of these, and pads them to 96x160, except the second to 160x96.
IMAGES = [generate_image(*shape) for shape in [(96, 150), (125, 96), (96, 131), (96, 160)]]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("detr")
    save_detr(directory)
    return directory


@pytest.fixture
def checkpoint_copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "detr")


@pytest.fixture(scope="module")
def estimator(top_down_model, checkpoint):
    return load_estimator(top_down_model, checkpoint)


def load_estimator(model, detector):
    """Return an estimator with one pose for each box. A constant replaces its pose network."""

    def predict_constant_poses(batch):
        shape = len(batch.pixels), 1, len(COCO)
        return PoseArrays(np.zeros((*shape, 2)), np.ones(shape), np.ones(shape[:2]))

    estimator = crnet_jax.load(model, detector=str(detector), box_threshold=0, nms_threshold=1)
    estimator._dispatch_batch = predict_constant_poses
    return estimator


def get_source_boxes(poses):
    """Return the boxes of `poses`, in the detector's order."""
    return poses.boxes[np.argsort(poses.box_indices)]


@pytest.fixture
def batch_shapes(estimator, monkeypatch):
    """Give the detector an accelerator's batches, of 2 images, and record their shapes."""
    shapes = []
    backend = estimator.detector.load()
    dispatch_batch = backend._dispatch_batch

    def record_batch(batch):
        shapes.append(batch.pixels.shape[:3])
        return dispatch_batch(batch)

    monkeypatch.setattr(detr, "_IMAGES_PER_CPU", 2)
    monkeypatch.setattr(backend, "_dispatch_batch", record_batch)
    return shapes


def test_boxes_of_each_label_match_transformers(tmp_path):
    image = IMAGES[0]
    save_detr(tmp_path, mixed_class_image=image)
    for label in ("person", "DOG"):
        expected = detect_with_transformers(tmp_path, image, label)
        assert len(expected) > 0
        np.testing.assert_allclose(Detector(str(tmp_path), label, COCO)(image), expected, atol=1e-3)


def test_boxes_of_an_elongated_image_are_inside_it(estimator):
    boxes = estimator.detector(generate_image(1, 900))[:, :4]
    assert len(boxes) > 0
    assert np.all((boxes >= 0) & (boxes <= [900, 1, 900, 1]))


def test_stream_batches_by_shape_and_skips_unreadable_images(estimator, batch_shapes, tmp_path):
    errors = []
    results = dict(
        estimator.stream([IMAGES[0], tmp_path / "absent.jpg", *IMAGES[1:]], errors.append)
    )
    assert list(results) == [0, 2, 3, 4]
    assert ["absent.jpg" in str(error) for error in errors] == [True]
    assert sorted(batch_shapes) == [(2, 96, 160), (2, 96, 160), (2, 160, 96)]
    for image, poses in zip(IMAGES, results.values(), strict=True):
        expected = detect_with_transformers(estimator.detector.name, image, "person")[:, :4]
        assert len(expected) > 0
        np.testing.assert_allclose(get_source_boxes(poses), expected, atol=1e-3)
        assert poses.scene.shape == image.shape[:2]


def test_rare_shape_delays_the_stream_by_a_bounded_image_count(estimator, batch_shapes):
    read_counter = itertools.count()
    images = itertools.chain([IMAGES[1]], itertools.repeat(IMAGES[0], 500))
    stream = estimator.stream(image for image, _ in zip(images, read_counter, strict=False))
    assert next(stream)[0] == 0
    assert (2, 160, 96) in batch_shapes
    assert next(read_counter) <= 20 + 4 * get_cpu_count()  # two thread pools read ahead


def test_video_batches_the_detector_if_it_runs_on_every_frame(estimator, batch_shapes, tmp_path):
    path = write_clip(tmp_path / "clip.mp4", [IMAGES[3]] * 5)
    frames = list(estimator.video(path, min_score=0, detection_interval=1))
    assert [frame.index for frame in frames] == [0, 1, 2, 3, 4]
    assert batch_shapes == [(2, 96, 160)] * 3


def test_video_runs_the_detector_at_growing_intervals(top_down_model, monkeypatch, tmp_path):
    image, keypoints = list(generate_crossing_frames(11))[1]
    boxes = np.column_stack([keypoints.min(axis=1) - 8, keypoints.max(axis=1) + 8, [1, 1]])
    detect = mock.Mock(return_value=boxes)
    monkeypatch.setattr(Detector, "load", mock.Mock())
    monkeypatch.setattr(Detector, "__call__", detect)
    estimator = crnet_jax.load(top_down_model)
    *_, frame = estimator.video(write_clip(tmp_path / "clip.mp4", [image] * 6))
    assert detect.call_count == 2
    np.testing.assert_allclose(
        np.sort(frame.poses.boxes, axis=0), np.sort(boxes[:, :4], 0), atol=10
    )
    assert sorted(frame.poses.track_ids) == [1, 2] and frame.draw().shape == image.shape


def test_detector_loads_without_importing_pytorch(checkpoint):
    script = """
import json, sys
from crnet_jax.inference.estimator import Detector
from crnet_jax.models.interface import PoseArrays
from crnet_jax.structures.known_skeletons import COCO
Detector(sys.argv[1], None, COCO).load()
print(json.dumps(sorted({"torch", "transformers", "timm"} & sys.modules.keys())))
"""
    assert run_python("-c", script, checkpoint).json == []


def test_unsupported_detr_runs_in_transformers(top_down_model, tmp_path, monkeypatch):
    save_detr(tmp_path, activation_function="gelu")
    estimator = load_estimator(top_down_model, tmp_path)
    assert isinstance(estimator.detector.load(), TransformersBackend)
    for image, poses in zip(IMAGES[:2], estimator(IMAGES[:2]), strict=True):
        assert len(poses) > 0
        np.testing.assert_allclose(get_source_boxes(poses), estimator.detector(image)[:, :4], 1e-6)

    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"'gelu'.*\.\[detector\].*\n.*--boxes"):
        Detector(str(tmp_path), None, COCO).load()


def test_pickled_weights_are_rejected(checkpoint_copy):
    weights_path = checkpoint_copy / "model.safetensors"
    tensors = safetensors.numpy.load_file(weights_path)
    state_dict = {key: torch.tensor(tensor) for key, tensor in tensors.items()}
    torch.save(state_dict, checkpoint_copy / "pytorch_model.bin")
    weights_path.unlink()
    with pytest.raises(InputError, match=r"cannot be loaded as a detector.*model\.safetensors"):
        Detector(str(checkpoint_copy), None, COCO).load()


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "is missing"),
        (np.zeros(5, np.float32), r"has the shape \(5,\), not \(4,\)"),
        (np.full(4, np.nan, np.float32), "is not finite"),
    ],
)
def test_invalid_tensor_is_named(checkpoint_copy, tensor, message):
    key = "class_labels_classifier.bias"
    tensors = safetensors.numpy.load_file(checkpoint_copy / "model.safetensors") | {key: tensor}
    if tensor is None:
        del tensors[key]
    safetensors.numpy.save_file(tensors, checkpoint_copy / "model.safetensors")
    with pytest.raises(InputError, match=f"model.safetensors.*{key} {message}"):
        Detector(str(checkpoint_copy), None, COCO).load()


def test_unknown_label_lists_the_classes(checkpoint):
    with pytest.raises(InputError, match=r"got 'dragon'. Its classes are Person, cat, dog"):
        Detector(str(checkpoint), "dragon", COCO).load()


def test_failed_download_names_mirror_setting_and_local_copy(checkpoint, monkeypatch, tmp_path):
    def download(*arguments, **options):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    detector = Detector(None, None, COCO)
    with pytest.raises(InputError, match=r"no route\n.*HF_ENDPOINT.*\n.*\n.*--boxes") as error:
        detector.load()
    command = str(error.value).splitlines()[-2].split()
    assert command[:3] == ["hf", "download", "facebook/detr-resnet-50"]
    assert command[command.index("--revision") + 1].startswith("1d5f47b")

    shutil.copytree(checkpoint, tmp_path / command[command.index("--local-dir") + 1])
    assert detector.load().class_names[1] == "dog"


def test_hub_name_of_another_detr_runs_in_jax(checkpoint, server, monkeypatch, tmp_path):
    for path, revision in itertools.product(checkpoint.iterdir(), ["main", "0" * 40]):
        server.files[f"/owner/detr/resolve/{revision}/{path.name}"] = path.read_bytes()
    url_template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    assert isinstance(Detector("owner/detr", None, COCO).load(), detr.DetrBackend)
    assert len(server.downloads) == 3


def test_repository_without_single_weights_file_needs_transformers(checkpoint, monkeypatch):
    def download(repository, file_name, revision):
        if file_name == "model.safetensors":
            raise RemoteEntryNotFoundError("404", response=mock.Mock(headers={}))
        return checkpoint / file_name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"has no model\.safetensors.*\.\[detector\]"):
        Detector("owner/sharded", None, COCO).load()


def test_remote_code_is_rejected(checkpoint_copy):
    marker_path = checkpoint_copy / "executed"
    (checkpoint_copy / "custom.py").write_text(f"open({str(marker_path)!r}, 'w').close()")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForObjectDetection": "custom.Model"}
    write_json_file(checkpoint_copy / "config.json", {"model_type": "custom", "auto_map": auto_map})
    with pytest.raises(InputError, match=r"cannot be loaded as a detector.*custom code"):
        Detector(str(checkpoint_copy), None, COCO).load()
    assert not marker_path.exists()
