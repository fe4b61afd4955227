"""Compares HigherHRNet-W32 and DETR in crnet-jax and its peers, on the same weights and inputs."""

import importlib
import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import workloads
from benchmarks.inputs import KEYPOINT_COUNT, MIXED_SHAPES, write_synthetic_dataset
from benchmarks.runner import AgreementCheck, BenchmarkCase, Workload, run_comparison
from benchmarks.timing import BenchmarkResult
from crnet_jax import runtime
from crnet_jax.config import HEATMAP_STRIDE
from crnet_jax.detection.loading import DEFAULT_DETECTOR
from crnet_jax.errors import check_input
from crnet_jax.io.model_io import read_safetensors, save_model
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import normalize_images
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.training.sample import Sample
from crnet_jax.weights.convert import convert_checkpoint
from crnet_jax.weights.torch_checkpoint import TorchCheckpoint
from experiments.coco_higherhrnet_w32 import RECIPE

_INSTANCE_COUNT = 5
_IMAGE_SHAPE = 640, 640


def _compute_pose_distance(poses: np.ndarray, peer_poses: np.ndarray) -> float:
    """Return the Hausdorff distance of two sets of poses (N, K, 2); inf if their sizes differ."""
    if poses.shape != peer_poses.shape:
        return np.inf
    distances = np.abs(poses[:, None] - peer_poses).max(axis=(2, 3))
    return float(max(distances.min(axis=0).max(), distances.min(axis=1).max()))


def _compute_relative_error(output: np.ndarray, peer_output: np.ndarray) -> float:
    error_norm = np.linalg.norm(np.ravel(output - peer_output))
    return float(error_norm / np.linalg.norm(np.ravel(peer_output)))


# A peer's error is up to half a stride-2 cell, and an image is larger than the network's input.
_POSE_AGREEMENT = AgreementCheck(_compute_pose_distance, tolerance=2.5, unit=" px")


def _create_peer_workload(factory_name: str, *arguments: Any) -> Workload:
    """Import the factory by name, so that only the peer's process loads PyTorch's GPU libraries."""
    return getattr(importlib.import_module("benchmarks.peers.workloads"), factory_name)(*arguments)


@dataclass(frozen=True)
class PeerComparisons:
    """The comparisons with PyTorch, and the files that they share in `scratch_directory`.

    `min_seconds`, `deadline`, the results and the errors are as in `run_comparison`.
    """

    scratch_directory: Path
    input_size: int
    batch_sizes: Sequence[int]
    instance_counts: Sequence[int]
    """The crowd sizes of `compare_decoding`."""
    use_torch_compile: bool
    """Whether to time `torch.compile` as well as eager PyTorch."""
    min_seconds: float
    deadline: float | None

    def compare_forward_pass(self) -> Iterator[BenchmarkResult]:
        """Time the network in evaluation mode, at each batch size."""
        cases = []
        for batch_size in self.batch_sizes:
            _, batch_path = self._generate_batch(batch_size)
            create_workload = partial(
                workloads.create_forward_workload, self._model_directory, batch_path
            )
            cases += self._create_batch_cases(create_workload, batch_path, batch_size)
            if not runtime.has_accelerator() and importlib.util.find_spec("onnxruntime"):
                from benchmarks.peers.onnx_runtime import create_forward_workload

                create_workload = partial(
                    create_forward_workload, self._model_directory, batch_path
                )
                name = f"onnxruntime, batch {batch_size}"
                cases.append(BenchmarkCase(name, create_workload, batch_size))
        return self._run_batch_cases("network", cases)

    def compare_train_step(self) -> Iterator[BenchmarkResult]:
        """Time one training step, at each batch size."""
        cases = []
        for batch_size in self.batch_sizes:
            batch, batch_path = self._generate_batch(batch_size)
            create_workload = partial(
                workloads.create_train_step_workload, self._model_directory, batch
            )
            cases += self._create_batch_cases(create_workload, batch_path, batch_size)
        return self._run_batch_cases("step", cases)

    def compare_decoding(self) -> Iterator[BenchmarkResult]:
        """Time the decoders on synthetic network outputs, at each instance count."""
        for instance_count in self.instance_counts:
            crowd_arguments = instance_count, self.input_size
            create_workload = partial(workloads.create_decoding_workload, *crowd_arguments)
            cases = [BenchmarkCase("crnet-jax", create_workload, is_baseline=True)]
            for decoder_name in self._decoder_names:
                create_workload = partial(
                    _create_peer_workload,
                    "create_decoding_workload",
                    self._torch_device,
                    decoder_name,
                    *crowd_arguments,
                )
                cases.append(BenchmarkCase(decoder_name, create_workload))
            title = f"decoding a crowd of {instance_count}"
            yield from run_comparison(
                title, cases, _POSE_AGREEMENT, self.min_seconds, self.deadline
            )

    def compare_prediction(self) -> Iterator[BenchmarkResult]:
        """Time the whole pipeline, from JPEG files to poses."""
        image_count = 64 if runtime.has_accelerator() else 2
        image_paths = write_synthetic_dataset(
            self.scratch_directory / "prediction", image_count, (_IMAGE_SHAPE,)
        )
        input_arguments = image_paths, _INSTANCE_COUNT, self.input_size
        create_workload = partial(
            workloads.create_prediction_workload, self._model_directory, *input_arguments
        )
        cases = [BenchmarkCase("crnet-jax", create_workload, image_count, is_baseline=True)]
        for decoder_name in self._decoder_names:
            create_workload = partial(
                _create_peer_workload,
                "create_prediction_workload",
                self._torch_device,
                self._torch_weights_path,
                decoder_name,
                *input_arguments,
            )
            cases.append(BenchmarkCase(f"PyTorch and {decoder_name}", create_workload, image_count))
        title = f"{image_count} images of {_INSTANCE_COUNT} people to poses"
        return run_comparison(title, cases, _POSE_AGREEMENT, self.min_seconds, self.deadline)

    def compare_detection(self) -> Iterator[BenchmarkResult]:
        """Time the default detector with its published weights, from JPEG files to boxes."""
        image_count = 64 if runtime.has_accelerator() else 4
        image_paths = write_synthetic_dataset(
            self.scratch_directory / "detection", image_count, MIXED_SHAPES[:4]
        )
        create_workload = partial(
            workloads.create_detection_workload, DEFAULT_DETECTOR, image_paths
        )
        cases = [BenchmarkCase("crnet-jax", create_workload, image_count, is_baseline=True)]
        for name, channels_last in {
            "transformers": False,
            "transformers, channels-last": True,
        }.items():
            create_workload = partial(
                _create_peer_workload,
                "create_detection_workload",
                self._torch_device,
                DEFAULT_DETECTOR,
                image_paths,
                channels_last,
            )
            cases.append(BenchmarkCase(name, create_workload, image_count))
        # In float32, the error comes from the rounding of the resized image to uint8.
        tolerance = 0.2 if runtime.has_accelerator() else 0.01
        agreement = AgreementCheck(_compute_relative_error, tolerance)
        title = f"{image_count} images to boxes"
        return run_comparison(title, cases, agreement, self.min_seconds, self.deadline)

    def _create_batch_cases(
        self, create_baseline: partial[Workload], batch_path: Path, batch_size: int
    ) -> list[BenchmarkCase]:
        """Return the baseline's case, and those of the peer factory that has the same name."""
        name = f"crnet-jax, batch {batch_size}"
        cases = [BenchmarkCase(name, create_baseline, batch_size, is_baseline=True)]
        compile_flags = {"PyTorch eager": False}
        if self.use_torch_compile:
            compile_flags["torch.compile"] = True
        for name, use_compile in compile_flags.items():
            create_workload = partial(
                _create_peer_workload,
                create_baseline.func.__name__,
                self._torch_device,
                self._torch_weights_path,
                batch_path,
                use_compile,
            )
            cases.append(BenchmarkCase(f"{name}, batch {batch_size}", create_workload, batch_size))
        return cases

    def _run_batch_cases(
        self, name: str, cases: Sequence[BenchmarkCase]
    ) -> Iterator[BenchmarkResult]:
        tolerance = 0.1 if runtime.has_accelerator() else 1e-3  # bfloat16 or float32
        agreement = AgreementCheck(_compute_relative_error, tolerance)
        title = f"{name} at {self.input_size}"
        return run_comparison(title, cases, agreement, self.min_seconds, self.deadline)

    def _generate_batch(self, batch_size: int) -> tuple[Sample, Path]:
        """Return a random training batch, and an .npz file of its input and its dense heatmaps."""
        rng = np.random.default_rng(0)
        method = create_method(RECIPE.create_model_config(COCO))
        size = self.input_size
        loss_mask = np.ones((size // HEATMAP_STRIDE, size // HEATMAP_STRIDE), bool)
        samples = []
        for _ in range(batch_size):
            image = rng.integers(0, 256, (size, size, 3), np.uint8)
            keypoints = rng.uniform(
                [0, 0, 1], [size, size, 1], (_INSTANCE_COUNT, KEYPOINT_COUNT, 3)
            )
            targets = method.encode_targets(keypoints, (size, size), loss_mask, RECIPE.targets)
            samples.append(Sample(image, targets))
        batch = jax.tree.map(lambda *arrays: np.stack(arrays), *samples)

        render_targets = jax.vmap(partial(method.render_targets, shape=(size, size)))
        coarse, fine = jax.jit(lambda targets: render_targets(targets).heatmaps)(batch.targets)
        images = normalize_images(batch.image, method.config.preprocessing)
        path = self.scratch_directory / f"batch{batch_size}.npz"
        np.savez(path, images=images, coarse=coarse, fine=fine)
        return batch, path

    @property
    def _torch_device(self) -> str:
        check_input(
            jax.device_count() == 1 and jax.default_backend() in ("cpu", "gpu"),
            f"the comparisons need the CPU or one GPU, got {runtime.describe_devices()}; "
            "select one with CUDA_VISIBLE_DEVICES",
        )
        return "cuda" if runtime.has_accelerator() else "cpu"

    @property
    def _decoder_names(self) -> list[str]:
        return ["SciPy", "MMPose"] if importlib.util.find_spec("mmpose") else ["SciPy"]

    @cached_property
    def _torch_weights_path(self) -> Path:
        check_input(
            importlib.util.find_spec("timm"), "the comparisons need `pip install torch timm`"
        )
        from benchmarks.peers.network import save_random_weights

        path = self.scratch_directory / "peer.safetensors"
        save_random_weights(path, KEYPOINT_COUNT)
        return path

    @cached_property
    def _model_directory(self) -> Path:
        weights_path = self._torch_weights_path
        checkpoint = TorchCheckpoint(weights_path, read_safetensors(weights_path))
        config = RECIPE.create_model_config(COCO).with_input_size(self.input_size)
        directory = self.scratch_directory / "model"
        save_model(directory, *convert_checkpoint(checkpoint, config))
        return directory
