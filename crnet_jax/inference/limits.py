"""The limit on the number of poses per image."""

from dataclasses import replace

import numpy as np

from crnet_jax.config import ModelConfig
from crnet_jax.structures.poses import Poses


def limit_poses(poses: Poses, config: ModelConfig) -> Poses:
    """Return the first `decoder.max_people` of `poses`, which are in descending order of score.

    `reached_max_people` is set if there are that many with a score of `min_drawn_score` or more.
    """
    max_count = config.decoder.max_people
    if len(poses) >= max_count and poses.scores[max_count - 1] >= config.min_drawn_score:
        poses = replace(poses, reached_max_people=True)
    return poses.select(np.arange(min(len(poses), max_count)))
