"""Compares the decoder with HigherHRNet's official parser, on the same network outputs."""

import pytest

from crnet_jax.evaluation.coco import compute_coco_scores
from crnet_jax.inference.letterbox import compute_letterbox
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.model_zoo import PRETRAINED_MODELS
from input_pipeline.formats.registry import open_dataset
from tests.helpers.noisy_network import decode_outputs, simulate_outputs

# The AP of HRNet/HigherHRNet-Human-Pose-Estimation at aa23881 on the outputs below, through its
# get_multi_stage_outputs, aggregate_results and HeatmapParser with its COCO settings. A change to
# the results of `simulate_outputs` requires new values.
OFFICIAL_AP = {"higherhrnet-w32-coco": 0.5460, "hrnet-w32-coco": 0.5309}


@pytest.mark.parametrize("name", OFFICIAL_AP)
def test_ap_is_at_least_that_of_official_parser(real_data, name):
    config = PRETRAINED_MODELS[name].config
    dataset = open_dataset(real_data / "coco", "val")
    labelled_images = [image for image in dataset.images if len(image.labelled_keypoints)]
    images = sorted(labelled_images, key=lambda image: image.id)[:60]
    results = []
    for image in images:
        letterbox = compute_letterbox(image.shape, config)
        outputs = simulate_outputs(image, letterbox, config.head.heatmap_strides)
        pose_arrays = decode_outputs(outputs, letterbox.content_size, letterbox.shape, config)
        results += letterbox.to_poses(pose_arrays).to_coco(image.id)
    assert compute_coco_scores(images, results, COCO)["AP"] >= OFFICIAL_AP[name] - 0.002
