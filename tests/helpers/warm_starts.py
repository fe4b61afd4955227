"""Helpers for the tests of `crnet train --init` and of weight transfer."""

import functools

import jax
import numpy as np
import safetensors.numpy

from crnet_jax.models.network import build_network
from crnet_jax.structures.known_skeletons import COCO
from tests.helpers.checkpoints import create_higherhrnet_state_dict
from tests.helpers.support import TINY_FLAGS, run_crnet, write_dataset


def write_coco_dataset(directory):
    return write_dataset(directory, COCO.names, 10)


def save_higherhrnet_checkpoint(directory):
    path = directory / "higher.safetensors"
    safetensors.numpy.save_file(create_higherhrnet_state_dict(), path)
    return path


def create_train_flags(data, workdir, init):
    return ["--data", data, "--workdir", workdir, *TINY_FLAGS, "--steps", 6, "--init", init]


def run_training(data, workdir, init, *flags, recipe="coco_w32"):
    """Train a tiny version of `recipe` for 6 steps, starting from `init`."""
    return run_crnet("train", recipe, *create_train_flags(data, workdir, init), *flags)


def compute_stride_4_maps(config, variables, images, train=False):
    """Return the heatmaps and the tags, concatenated as HigherHRNet's first output is."""
    apply = functools.partial(build_network(config).apply, train=train, mutable=True)
    outputs, _ = jax.jit(apply)(variables, images)
    return np.concatenate([outputs.heatmaps[0], outputs.tags], axis=-1)
