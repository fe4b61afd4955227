"""Traces a recipe's programs on a mesh. As a script, it prints their collectives as JSON."""

import functools
import json
import math
import re
import sys
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType

from crnet_jax import runtime
from crnet_jax.inference.batching import NetworkInput
from crnet_jax.inference.pipeline import compile_predict_function
from crnet_jax.models.network import build_network
from crnet_jax.training.step import TrainState, create_train_state
from experiments.api import load_recipe
from experiments.api.initialization import create_random_weights
from experiments.api.training_task import (
    create_batch_layout,
    create_recipe_transform,
    create_training_task,
)
from input_pipeline.splits import Splits
from tests.helpers.support import read_coco, write_dataset

TINY_HRNET_BACKBONE_OVERRIDES = {
    "network.width": 4,
    "network.stem_width": 4,
    "network.stage_modules": [1],
    "network.blocks": 1,
}
TINY_HRNET_OVERRIDES = TINY_HRNET_BACKBONE_OVERRIDES | {"network.refined_blocks": 1}
TINY_RESNET_OVERRIDES = {
    "network.width": 4,
    "network.depths": [1, 1, 1, 1],
    "network.head_widths": [8, 8, 8],
}

_COLLECTIVE_PATTERN = (
    "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
)


class TracedPrograms(NamedTuple):
    """The programs of a training step, and their abstract inputs."""

    gradient: jax.stages.Traced
    update: jax.stages.Traced
    state: TrainState
    images: jax.ShapeDtypeStruct


def trace_train_step(recipe, dataset, mesh):
    """Trace both programs of the training step from shapes alone, so `mesh` may be abstract."""
    transform = create_recipe_transform(recipe, dataset)
    layout = create_batch_layout(recipe, host_count=1, device_count=mesh.size)
    weights = create_random_weights(transform.method.config, 0)
    task = create_training_task(recipe, weights, Splits(dataset, None), layout, worker_count=0)

    def to_batch_shape(array):
        shape = layout.batch_size, *array.shape
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=runtime.get_batch_sharding(mesh))

    def to_replicated_shape(array):
        sharding = runtime.get_replicated_sharding(mesh)
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    create_state = functools.partial(create_train_state, optimizer=task.optimizer)
    state = jax.tree.map(to_replicated_shape, jax.eval_shape(create_state, weights.variables))
    batch = jax.tree.map(to_batch_shape, transform.create_stream(0)[0].sample)
    return TracedPrograms(*task.create_train_step(mesh).trace(state, batch), state, batch.image)


def trace_inference(recipe, dataset, mesh, programs):
    """Trace the predict function, for the variables and images of the training `programs`."""
    config = recipe.create_model_config(dataset.skeleton)
    network = build_network(config, runtime.get_compute_dtype(recipe.precision))
    images = programs.images
    content_sizes = jax.ShapeDtypeStruct((len(images), 2), np.float32, sharding=images.sharding)
    predict = compile_predict_function(network, mesh)
    return predict.trace(programs.state.variables, NetworkInput(images, content_sizes))


def summarize_collectives(program):
    """Return the types of collective in the partitioned `program`, and their total size."""
    text = program.lower().compile({"xla_backend_optimization_level": 0}).as_text()
    types, element_count = set(), 0
    for result, name in re.findall(rf" = (.*) ({_COLLECTIVE_PATTERN})(?:-start)?\(", text):
        types.add(name)
        for shape in re.findall(r"\[([\d,]*)\]", result):
            element_count += math.prod(int(size) for size in shape.split(",") if size)
    return {"types": sorted(types), "element_count": element_count}


def assert_lowers_for_256_accelerators(recipe, data_directory):
    """Assert that the programs of a bfloat16 `recipe` are partitioned on both TPU and CUDA."""
    mesh = AbstractMesh((256,), ("data",), (AxisType.Auto,))
    keypoint_names = [f"keypoint{index}" for index in range(17)]
    dataset = read_coco(write_dataset(data_directory, names=keypoint_names))
    programs = trace_train_step(recipe, dataset, mesh)
    inference = trace_inference(recipe, dataset, mesh, programs)
    for platform in ("tpu", "cuda"):
        update_text = programs.update.lower(lowering_platforms=(platform,)).as_text()
        assert "num_partitions = 256" in update_text
        for program in (programs.gradient, inference):
            text = program.lower(lowering_platforms=(platform,)).as_text()
            assert "mhlo.num_partitions = 256" in text and "xbf16>" in text
            assert f"tensor<256x{recipe.input_size}x" in text and "callback" not in text


def print_collectives(annotation_path, recipe_name, overrides_json):
    recipe = load_recipe(recipe_name, json.loads(overrides_json), precision="float32")
    dataset = read_coco(annotation_path)
    mesh = runtime.create_data_mesh()
    programs = trace_train_step(recipe, dataset, mesh)
    summary = {
        "gradient": summarize_collectives(programs.gradient),
        "update": summarize_collectives(programs.update),
        "inference": summarize_collectives(trace_inference(recipe, dataset, mesh, programs)),
        "variable_count": sum(leaf.size for leaf in jax.tree.leaves(programs.state.variables)),
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    print_collectives(*sys.argv[1:])
