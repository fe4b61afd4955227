"""The crnet-jax workload of each comparison. `peers/workloads.py` has the PyTorch equivalents."""

from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import crnet_jax
from benchmarks.components import create_step_workload
from benchmarks.inputs import generate_crowd_outputs, mask_hidden_keypoints
from benchmarks.runner import Workload
from crnet_jax import runtime
from crnet_jax.detection.loading import load_backend
from crnet_jax.io.images import read_image
from crnet_jax.io.model_io import read_model
from crnet_jax.methods.associative_embedding.method import AssociativeEmbedding
from crnet_jax.methods.base import ForwardFunction, create_method
from crnet_jax.models.interface import NetworkOutputs, PoseArrays
from crnet_jax.models.network import build_network
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.structures.poses import Poses
from crnet_jax.threads import map_in_threads
from crnet_jax.training.loss import NetworkLoss
from crnet_jax.training.optimizers import create_optimizer
from crnet_jax.training.sample import Sample
from crnet_jax.training.schedule import create_schedule
from crnet_jax.training.step import TrainStep, create_train_state
from experiments.coco_higherhrnet_w32 import RECIPE


def create_forward_workload(model_directory: Path, batch_path: Path) -> Workload:
    """Return a workload from the images in the .npz file `batch_path` to stride-2 heatmaps."""
    estimator = crnet_jax.load(model_directory)
    images = jax.device_put(np.load(batch_path)["images"])
    return Workload(lambda: estimator.forward(images).heatmaps[-1], jax.block_until_ready)


def create_train_step_workload(model_directory: Path, batch: Sample) -> Workload:
    """Return a workload that runs one training step on `batch`, and returns the stride-4 loss."""
    runtime.enable_compilation_cache()
    config, variables = read_model(model_directory)
    loss = NetworkLoss(build_network(config, runtime.get_compute_dtype()), RECIPE.loss)
    optimizer = create_optimizer(RECIPE.optimizer, RECIPE.backbone)
    schedule = create_schedule(RECIPE.optimizer, 1000, len(batch.image))
    train_step = TrainStep(loss, optimizer, schedule, runtime.create_data_mesh())
    state = create_train_state(variables, optimizer)
    return create_step_workload(train_step, state, batch, metric_name="heatmap")


def create_decoding_workload(instance_count: int, input_size: int) -> Workload:
    """Return a workload that decodes a synthetic crowd from the outputs of both flip-test views."""
    runtime.enable_compilation_cache()
    method = create_method(RECIPE.create_model_config(COCO))

    @jax.jit
    def decode_outputs(outputs: NetworkOutputs) -> PoseArrays:
        images = jnp.zeros((1, input_size, input_size, 3))
        return method.predict(lambda _images: outputs, images, jnp.full((1, 2), input_size))

    def extract_keypoints(poses: PoseArrays) -> np.ndarray:
        keypoints, keypoint_scores, scores = (np.asarray(array[0]) for array in poses)
        return mask_hidden_keypoints(keypoints[scores > 0], keypoint_scores[scores > 0])

    outputs = jax.device_put(_generate_network_outputs(instance_count, input_size))
    return Workload(lambda: jax.device_get(decode_outputs(outputs)), to_numpy=extract_keypoints)


def create_prediction_workload(
    model_directory: Path, image_paths: Sequence[Path], instance_count: int, input_size: int
) -> Workload:
    """Return a workload from the files `image_paths` to their poses.

    Random weights detect no instances, so the network's outputs are scaled by 1e-6 and added to
    those of a synthetic crowd. This patches `AssociativeEmbedding` for the rest of the process.
    """
    crowd_outputs = _generate_network_outputs(instance_count, input_size)
    run_flip_test = AssociativeEmbedding.run_flip_test

    def add_crowd_maps(maps: jax.Array, crowd_maps: np.ndarray) -> jax.Array:
        """Add the crowd's two views (2, H, W, K) to the interleaved views (2N, H, W, K)."""
        return (1e-6 * maps.reshape(-1, *crowd_maps.shape) + crowd_maps).reshape(maps.shape)

    def run_flip_test_with_crowd(
        method: AssociativeEmbedding, forward: ForwardFunction, images: jax.Array
    ) -> NetworkOutputs:
        return run_flip_test(
            method,
            lambda views: jax.tree.map(add_crowd_maps, forward(views), crowd_outputs),
            images,
        )

    def extract_keypoints(predictions: Sequence[Poses]) -> np.ndarray:
        return np.concatenate(
            [mask_hidden_keypoints(poses.keypoints, poses.keypoint_scores) for poses in predictions]
        )

    estimator = crnet_jax.load(model_directory)
    if estimator.config.head == RECIPE.head:  # the crowd's maps fit only HigherHRNet's head
        mock.patch.object(AssociativeEmbedding, "run_flip_test", run_flip_test_with_crowd).start()
    return Workload(lambda: estimator(list(image_paths)), to_numpy=extract_keypoints)


def create_detection_workload(detector_name: str, image_paths: Sequence[Path]) -> Workload:
    """Return a workload from the files `image_paths` to the boxes (N, Q, 4) of all Q queries."""
    runtime.enable_compilation_cache()
    backend = load_backend(detector_name, runtime.get_compute_dtype())

    def detect_boxes() -> list[np.ndarray]:
        requests = map_in_threads(
            lambda path: backend.create_request(read_image(path)), image_paths
        )
        results = backend.run_requests(enumerate(requests), max_batch_size=len(image_paths))
        return [detections.boxes for _, detections in results]

    return Workload(detect_boxes)


def _generate_network_outputs(instance_count: int, input_size: int) -> NetworkOutputs:
    coarse, fine, tags = generate_crowd_outputs(instance_count, input_size)
    return NetworkOutputs((coarse, fine), tags)  # type: ignore[arg-type]
