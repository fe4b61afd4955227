"""Random outputs and targets of the instance heatmap method, without a backbone."""

import jax
import numpy as np

from crnet_jax.methods.base import create_method
from crnet_jax.structures.known_skeletons import create_skeleton_from_names
from experiments.api import InstanceHeatmapRecipe
from tests.helpers.support import PAWS, TINY_BACKBONE

INPUT_SHAPE = 64, 96


def create_instance_method(**decoder_settings):
    recipe = InstanceHeatmapRecipe(backbone=TINY_BACKBONE, input_size=64)
    config = recipe.create_model_config(create_skeleton_from_names(PAWS))
    return create_method(config.with_decoder(**decoder_settings))


def create_random_outputs(method, batch_size, seed=0):
    """Return the head's outputs for random features, with weights that all affect them."""
    rng = np.random.default_rng(seed)
    features = [rng.normal(size=(batch_size, 16, 24, 4)).astype(np.float32)]
    head = method.build_head(np.float32, remat=False)
    shapes = jax.eval_shape(lambda: head.init(jax.random.key(0), features, False))
    variables = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), shapes)
    return jax.jit(lambda variables: head.apply(variables, features, False))(variables)


def stack_samples(samples):
    return jax.tree.map(lambda *arrays: np.stack(arrays), *samples)
