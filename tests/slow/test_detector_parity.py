"""DETR against transformers: the published weights, timm's backbones, bfloat16 and two devices."""

import json

import cv2
import jax.numpy as jnp
import numpy as np
from PIL import Image

from crnet_jax.detection.detr import DetrBackend
from crnet_jax.detection.loading import DEFAULT_DETECTOR, load_backend
from crnet_jax.detection.transformers_backend import TransformersBackend
from crnet_jax.io.images import read_image
from tests.helpers.detr_models import (
    TIMM_RESNET,
    assert_detr_matches_transformers,
    detect_with_transformers,
    generate_image,
    save_detr,
)
from tests.helpers.support import run_python, write_json_file

RESIZED_SHAPES = {397133: (800, 1199), 1000: (800, 1066), 2431: (1120, 800)}  # by image id


def test_all_queries_match_transformers(real_data, hub):
    hub(DEFAULT_DETECTOR)
    backend = load_backend(DEFAULT_DETECTOR, np.float32)
    assert isinstance(backend, DetrBackend)
    reference = TransformersBackend(DEFAULT_DETECTOR)
    # Both get resized images, because Pillow and torchvision round to uint8 differently.
    images = [
        cv2.resize(read_image(real_data / f"coco/val2017/{image_id:012}.jpg"), shape[::-1])
        for image_id, shape in RESIZED_SHAPES.items()
    ]
    requests = enumerate(map(backend.create_request, images))
    results = dict(backend.run_requests(requests, max_batch_size=2))
    for index, image in enumerate(images):
        actual, expected = results[index], reference.create_request(image).postprocess([])
        assert np.sum(expected.scores > 0.5) >= 5
        np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-3)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.1)
        np.testing.assert_array_equal(actual.class_indices, expected.class_indices)


def test_accuracy_command_scores_both_implementations(real_data, hub, tmp_path):
    hub(DEFAULT_DETECTOR)
    content = json.loads((real_data / "coco/annotations/person_keypoints_val2017.json").read_text())
    content["images"] = [image for image in content["images"] if image["id"] == 397133]
    write_json_file(tmp_path / "subset.json", content)
    arguments = tmp_path / "subset.json", real_data / "coco/val2017"
    result = run_python("-m", "benchmarks.detector_accuracy", *arguments, HF_HUB_OFFLINE=0)
    assert result.status == 0, result.stderr
    scores = [float(line.split()[3]) for line in result.stdout.splitlines()]
    assert len(scores) == 2
    assert min(scores) > 0.6


def test_random_timm_backbone_matches_transformers(tmp_path):
    assert_detr_matches_transformers(tmp_path, backbone_config=TIMM_RESNET)


def test_bfloat16_is_close_to_transformers(tmp_path):
    assert_detr_matches_transformers(tmp_path, jnp.bfloat16, tolerance=0.1)


def test_estimator_on_two_devices_detects_without_pytorch(top_down_model, tmp_path):
    save_detr(tmp_path)
    images = [generate_image(96, width) for width in (150, 131, 160)]
    paths = [tmp_path / f"{index}.png" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        Image.fromarray(image).save(path)
    script = """
import json, sys
import crnet_jax
model, detector, *paths = sys.argv[1:]
estimator = crnet_jax.load(
    model, detector=detector, detector_label="person", box_threshold=0, nms_threshold=1, flip=False
)
boxes = [poses.boxes[poses.box_indices.argsort()].tolist() for poses in estimator(paths)]
print(json.dumps([boxes, sorted({"torch", "transformers", "timm"} & sys.modules.keys())]))
"""
    result = run_python("-c", script, top_down_model, tmp_path, *paths, device_count=2)
    boxes, imported_modules = result.json
    assert imported_modules == []
    for image, image_boxes in zip(images, boxes, strict=True):
        expected = detect_with_transformers(tmp_path, image, "person")[:, :4]
        assert len(expected) > 0
        np.testing.assert_allclose(image_boxes, expected, atol=1e-3)
