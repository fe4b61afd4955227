"""The PyTorch workload of each comparison, under the name of its crnet-jax equivalent.

The network is channels-last. On a GPU, it uses bfloat16 and cuDNN's autotuning. `device` is "cpu"
or "cuda", and `decoder_name` is a key of `DECODERS`.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import safetensors.torch
import torch
from torch.nn import functional

from benchmarks.inputs import KEYPOINT_COUNT, generate_crowd_outputs, mask_hidden_keypoints
from benchmarks.peers.decoders import DECODERS, merge_views
from benchmarks.peers.network import HigherHRNet
from benchmarks.runner import Workload
from crnet_jax import geometry
from crnet_jax.config import Preprocessing


def create_forward_workload(
    device: str, weights_path: Path, batch_path: Path, use_compile: bool
) -> Workload:
    """Return a workload from the images in the .npz file `batch_path` to stride-2 heatmaps."""
    model = _load_model(device, weights_path, use_compile).eval()
    images = _to_nchw_tensor(device, np.load(batch_path)["images"])

    def run_forward_pass() -> Any:
        with torch.inference_mode(), _enable_autocast(device):
            return model(images)[1].permute(0, 2, 3, 1)

    return _create_device_workload(device, run_forward_pass)


def create_train_step_workload(
    device: str, weights_path: Path, batch_path: Path, use_compile: bool
) -> Workload:
    """Return a workload that runs one Adam step, and returns the stride-4 heatmap loss.

    Unlike crnet-jax's step, it does not normalize the images, render targets or have a tag loss.
    """
    model = _load_model(device, weights_path, use_compile).train()
    batch = np.load(batch_path)
    images, coarse_targets, fine_targets = (
        _to_nchw_tensor(device, batch[name]) for name in ("images", "coarse", "fine")
    )
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def run_step() -> Any:
        optimizer.zero_grad()
        with _enable_autocast(device):
            maps, fine = model(images)
        coarse_loss = functional.mse_loss(maps[:, :KEYPOINT_COUNT].float(), coarse_targets)
        (coarse_loss + functional.mse_loss(fine.float(), fine_targets)).backward()
        optimizer.step()
        return coarse_loss.detach()

    return _create_device_workload(device, run_step)


def create_decoding_workload(
    device: str, decoder_name: str, instance_count: int, input_size: int
) -> Workload:
    """Return a workload that decodes a synthetic crowd from the outputs of both flip-test views."""
    outputs = [
        _to_nchw_tensor(device, maps).contiguous()
        for maps in generate_crowd_outputs(instance_count, input_size)
    ]
    return Workload(
        lambda: DECODERS[decoder_name](*merge_views(*outputs)),
        to_numpy=lambda poses: mask_hidden_keypoints(*poses),
    )


def create_prediction_workload(
    device: str,
    weights_path: Path,
    decoder_name: str,
    image_paths: Sequence[Path],
    instance_count: int,
    input_size: int,
) -> Workload:
    """Return a workload from square image files to poses, one at a time and with the flip test.

    The network's outputs are scaled by 1e-6 and added to those of a synthetic crowd.
    """
    model = _load_model(device, weights_path, use_compile=False).eval()
    crowd_outputs = [
        _to_nchw_tensor(device, maps) for maps in generate_crowd_outputs(instance_count, input_size)
    ]
    preprocessing = Preprocessing()
    mean = 255 * torch.tensor(preprocessing.mean, device=device).view(3, 1, 1)
    std = 255 * torch.tensor(preprocessing.std, device=device).view(3, 1, 1)

    def predict_keypoints(path: Path) -> np.ndarray:
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        assert image is not None
        resized = cv2.resize(image, (input_size, input_size))
        inputs = (_to_nchw_tensor(device, resized[None]) - mean) / std
        with torch.inference_mode(), _enable_autocast(device):
            maps, fine = model(torch.cat([inputs, inputs.flip(3)]))
        outputs = maps[:, :KEYPOINT_COUNT], fine, maps[:, KEYPOINT_COUNT:]
        combined_outputs = [
            1e-6 * output.float() + crowd_output
            for output, crowd_output in zip(outputs, crowd_outputs, strict=True)
        ]
        keypoints, scores = DECODERS[decoder_name](*merge_views(*combined_outputs))
        return mask_hidden_keypoints(geometry.to_pixels(keypoints, len(image) / input_size), scores)

    return Workload(
        lambda: [predict_keypoints(path) for path in image_paths], to_numpy=np.concatenate
    )


def create_detection_workload(
    device: str, detector_name: str, image_paths: Sequence[Path], channels_last: bool
) -> Workload:
    """Return a workload from image files to the boxes of all queries, one image at a time.

    Without `channels_last`, the model has the memory format that transformers loads it in.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    processor = transformers.AutoImageProcessor.from_pretrained(detector_name)
    model = transformers.AutoModelForObjectDetection.from_pretrained(detector_name)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    model.to(device, memory_format=memory_format)

    def detect_boxes(path: Path) -> np.ndarray:
        image = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        assert image is not None
        pixels = processor(images=image, return_tensors="pt")["pixel_values"]
        with torch.inference_mode(), _enable_autocast(device):
            outputs = model(pixels.to(device).contiguous(memory_format=memory_format))
        (detections,) = processor.post_process_object_detection(
            outputs, threshold=-1, target_sizes=[image.shape[:2]]
        )
        return detections["boxes"].float().cpu().numpy()

    return Workload(lambda: [detect_boxes(path) for path in image_paths])


def _load_model(device: str, weights_path: Path, use_compile: bool) -> Any:
    torch.backends.cudnn.benchmark = True
    model = HigherHRNet(KEYPOINT_COUNT)
    model.load_state_dict(safetensors.torch.load_file(weights_path))
    model.to(device, memory_format=torch.channels_last)
    return torch.compile(model) if use_compile else model


def _to_nchw_tensor(device: str, nhwc_array: np.ndarray) -> Any:
    return torch.tensor(nhwc_array, device=device).permute(0, 3, 1, 2)


def _enable_autocast(device: str) -> Any:
    return torch.autocast(device, torch.bfloat16, enabled=device == "cuda")


def _create_device_workload(device: str, function: Callable[[], Any]) -> Workload:
    """Return the workload of a `function` that returns a tensor on `device`."""

    def to_numpy(tensor: Any) -> np.ndarray:
        return tensor.float().cpu().numpy()

    if device == "cpu":
        return Workload(function, to_numpy=to_numpy)

    # Each call has its own event, because synchronizing the device would stall the next call.
    def run_and_record_event() -> tuple[Any, Any]:
        return function(), torch.cuda.current_stream().record_event()

    return Workload(
        run_and_record_event,
        synchronize=lambda tensor_and_event: tensor_and_event[1].synchronize(),
        to_numpy=lambda tensor_and_event: to_numpy(tensor_and_event[0]),
        free_device_memory=torch.cuda.empty_cache,
    )
