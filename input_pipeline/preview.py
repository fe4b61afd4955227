"""Draws a training sample from the arrays that the loss reads."""

import jax
import numpy as np

from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.drawing import draw_heatmaps, draw_poses
from crnet_jax.methods.base import PoseMethod, create_method
from crnet_jax.structures.poses import Poses
from crnet_jax.training.sample import Sample
from input_pipeline.oracle import decode_targets

_MASK_TINT = np.array([170, 0, 0], np.uint8)


def draw_sample(sample: Sample, method: PoseMethod) -> np.ndarray:
    """Return RGB uint8 panels side by side: the decoded targets, then each heatmap target.

    Regions that the loss ignores are red in the heatmap panels.
    """
    method = create_method(method.config.with_single_scale())
    shape = sample.image.shape[0], sample.image.shape[1]
    keypoints, keypoint_scores, scores = jax.device_get(
        decode_targets(method, sample.targets, shape, np.array(shape, np.float32))
    )
    poses = Poses(keypoints, keypoint_scores, (scores > 0).astype(float))
    panels = [draw_poses(sample.image, poses, method.config.skeleton)]

    background = sample.image
    if (loss_mask := method.get_loss_mask(sample.targets)) is not None:
        pixel_mask = loss_mask.repeat(HEATMAP_STRIDE, axis=0).repeat(HEATMAP_STRIDE, axis=1)
        background = np.where(pixel_mask[..., None], sample.image, sample.image // 3 + _MASK_TINT)
    for heatmaps in method.render_targets(sample.targets, shape).heatmaps:
        panels.append(draw_heatmaps(background, np.asarray(heatmaps)))
    return np.hstack(panels)
