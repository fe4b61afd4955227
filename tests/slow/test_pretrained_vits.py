"""ViT models with their published weights. A test is skipped if these cannot be downloaded."""

import cv2
import jax
import jax.numpy as jnp
import numpy as np
import pooch
import pytest

import crnet_jax
from crnet_jax.io.images import read_image
from crnet_jax.models.interface import normalize_images
from crnet_jax.structures.known_skeletons import COCO
from experiments.api import load_recipe
from experiments.api.initialization import load_initial_weights
from tests.helpers.support import compute_relative_error
from tests.helpers.transformers_models import run_model, transformers

PHOTO_URL = "http://images.cocodataset.org/val2017/000000000139.jpg"
BOX = [384.43, 172.21, 15.12, 35.74]


@pytest.mark.parametrize("shape", [(224, 224), (168, 112)])
def test_dinov2_features_match_transformers(hub, real_data, shape):
    name = hub("facebook/dinov2-small")
    config = load_recipe("coco_dinov2_s").create_model_config(COCO)
    variables = load_initial_weights(name, config, seed=0).variables
    photo = read_image(min((real_data / "coco" / "val2017").glob("*.jpg")))
    images = np.asarray(normalize_images([cv2.resize(photo, shape[::-1])], config.preprocessing))

    module = config.backbone.build_module(jnp.float32, remat=False)
    params = {"params": variables["params"]["trunk"]}
    [features] = jax.jit(module.apply, static_argnums=2)(params, images, False)
    tokens = run_model(transformers.AutoModel.from_pretrained(name), images).last_hidden_state
    expected = tokens[:, 1:].reshape(features.shape).numpy()
    # Relative, because PyTorch's own float32 result is up to 2e-4 from its float64 result.
    assert np.abs(features - expected).max() < 1e-4 * np.abs(expected).max()
    assert compute_relative_error(features, expected) < 2e-5


@pytest.mark.parametrize(
    ("name", "x", "y", "score"),
    [
        ("usyd-community/vitpose-base-simple", 398.1805, 181.8084, 0.8666),
        ("usyd-community/vitpose-plus-small", 398.1597, 181.6902, 0.9051),
    ],
)
def test_vitpose_gives_published_nose(hub, tmp_path, name, x, y, score):
    """The values and their tolerance are those of transformers' conversion script."""
    estimator = crnet_jax.load(hub(name), blur_sigma=0.8, precision="float32")
    photo = pooch.retrieve(PHOTO_URL, known_hash=None, path=tmp_path)
    poses = estimator(photo, [BOX], box_format="xywh")
    np.testing.assert_allclose(poses.keypoints[0, 0], [x, y], atol=0.05)
    assert poses.keypoint_scores[0, 0] == pytest.approx(score, abs=0.05)
