"""The Python interface to a trained model."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, get_args, overload

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from crnet_jax import runtime
from crnet_jax.checks import check_range
from crnet_jax.config import ModelConfig, Precision
from crnet_jax.detection.detector import Detector
from crnet_jax.errors import InputError, check_input
from crnet_jax.inference.batching import InferenceRequest, NetworkInput, run_requests
from crnet_jax.inference.bottom_up import BottomUpPipeline
from crnet_jax.inference.inputs import (
    ImageBoxes,
    map_inputs,
    parse_box_argument,
    zip_images_and_boxes,
)
from crnet_jax.inference.pipeline import InferencePipeline, compile_predict_function
from crnet_jax.inference.top_down import TopDownPipeline
from crnet_jax.io.files import AnyPath
from crnet_jax.io.images import ImageLike, read_image
from crnet_jax.log import logger
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import NetworkOutputs, PoseArrays, Variables, normalize_images
from crnet_jax.models.variables import flatten_variables
from crnet_jax.structures.boxes import BoxFormat, parse_boxes
from crnet_jax.structures.poses import Poses
from crnet_jax.structures.render_context import RenderContext
from crnet_jax.threads import map_in_threads
from crnet_jax.video.box_propagation import (
    DEFAULT_DETECTION_INTERVAL,
    predict_with_propagated_boxes,
)

if TYPE_CHECKING:
    from crnet_jax.video.frames import Frame
    from crnet_jax.video.smoothing import OneEuro

type _DetectedImage = tuple[np.ndarray, np.ndarray, RenderContext]
"""An image's pixels (H, W, 3), the detector's boxes (N, 5) and its context."""

_apply_network = jax.jit(nn.Module.apply, static_argnums=0)

# How long an input may wait for others of the same shape to fill its batch.
_MAX_PENDING_IMAGE_BATCHES = 32
_MAX_PENDING_FRAME_BATCHES = 3
_MAX_PENDING_FRAMES = 128  # the pixels of pending video frames stay in memory


class Estimator:
    """Predicts poses in images and videos, on all devices of this host. See `crnet_jax.load`.

    Args:
        config: the model's config.
        variables: the weights, as Flax's nested dictionaries.
        batch_size: as in `load`.
        precision: as in `load`.
        detector: as in `load`.
        detector_label: as in `load`.

    Attributes:
        config: the architecture, skeleton, preprocessing and decoder settings.
        variables: the weights, replicated on all devices.
        dtype: the dtype that the network computes in.
        batch_size: the number of network inputs per batch, over all devices.
        detector: the detector of a top-down model, or None for a bottom-up model.
        model_directory: the model directory that `load` read, or None.
        warn_at_max_people: whether the next image whose poses reach `max_people` logs a warning.

    Raises:
        InputError: if `batch_size` or `precision` is invalid, or a bottom-up model has a detector.
    """

    def __init__(
        self,
        config: ModelConfig,
        variables: Variables,
        batch_size: int | None = None,
        precision: Precision = "auto",
        detector: str | None = None,
        detector_label: str | None = None,
    ) -> None:
        check_runtime_options(batch_size, precision)
        self.config = config
        self.model_directory: AnyPath | None = None
        self.detector: Detector | None = None
        self._pipeline: InferencePipeline
        method = create_method(config)
        self.dtype = dtype = runtime.get_compute_dtype(precision)
        if method.requires_boxes:
            self.detector = Detector(detector, detector_label, config.skeleton, dtype)
            self._pipeline = TopDownPipeline(method, dtype, self.detector)
        else:
            check_input(
                not detector and not detector_label,
                "a bottom-up model takes no detector, "
                f"got detector={detector!r} and detector_label={detector_label!r}",
            )
            self._pipeline = BottomUpPipeline(method, dtype)
        self.warn_at_max_people = True
        self._mesh = runtime.create_local_mesh()
        self.variables = jax.device_put(variables, runtime.get_replicated_sharding(self._mesh))
        if batch_size is None:
            batch_size = self._get_default_batch_size(streaming=True)
        self.batch_size = runtime.round_up_to_multiple(batch_size, self._mesh.size)

    @overload
    def __call__(
        self, images: ImageLike, boxes: Any = ..., box_format: BoxFormat = ...
    ) -> Poses: ...
    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], boxes: Any = ..., box_format: BoxFormat = ...
    ) -> list[Poses]: ...
    def __call__(
        self,
        images: ImageLike | Sequence[ImageLike],
        boxes: Any = None,
        box_format: BoxFormat = "xyxy",
    ) -> Poses | list[Poses]:
        """Predict the poses in one image, or in each image of a list.

        Args:
            images: a path, a PIL image or an RGB uint8 array (H, W, 3), or a list or tuple of them.
            boxes: for a top-down model, (N, 4) in pixels or (N, 5) with scores; for a list of
                images, a list of those. "whole-image" uses one box that covers each image, and None
                runs the detector. A bottom-up model requires None.
            box_format: "xyxy" for left, top, right and bottom, or "xywh" for COCO's format.

        Returns:
            The poses in image coordinates, or for a list of images a list in the same order.

        Raises:
            InputError: if an image is unreadable, `boxes` is invalid, the detector cannot be
                loaded, or the model has no trained head.
        """
        if isinstance(images, list | tuple):
            results = self._stream_poses(images, None, boxes, box_format, store_thumbnails=True)
            return [poses for _, poses in results]
        self._prepare_inference(boxes)
        parsed_boxes = parse_box_argument(boxes, box_format)
        request = self._create_request(images, parsed_boxes, store_thumbnail=True)  # type: ignore[arg-type]
        return self._run_request(request)

    def stream(
        self,
        images: Iterable[ImageLike],
        on_error: Callable[[InputError], object] | None = None,
        boxes: Iterable[Any] | None = None,
        box_format: BoxFormat = "xyxy",
    ) -> Iterator[tuple[int, Poses]]:
        """Predict the poses in any number of images, in batches and in bounded memory.

        Args:
            images: paths, PIL images or RGB uint8 arrays (H, W, 3). They are consumed lazily.
            on_error: receives the error of each unreadable image, which is then skipped. With
                None, the error is raised.
            boxes: one entry for each image, or "whole-image" or None, as in `__call__`.
            box_format: as in `__call__`.

        Yields:
            The index of each image in `images` and its poses, in order.

        Raises:
            InputError: as in `__call__`.
        """
        if isinstance(images, str | os.PathLike):
            raise InputError(f"images must be an iterable of images, got the single path {images}")
        return self._stream_poses(images, on_error, boxes, box_format, store_thumbnails=False)

    def video(
        self,
        path: str | os.PathLike[str] | int,
        *,
        smooth: "bool | OneEuro" = False,  # noqa: UP037 (`inspect.signature` would evaluate it)
        min_score: float = 0.2,
        max_gap: float | None = None,
        instance_count: int | None = None,
        detection_interval: int = DEFAULT_DETECTION_INTERVAL,
        boxes: Any = None,
        box_format: BoxFormat = "xyxy",
    ) -> "Iterator[Frame]":  # noqa: UP037
        """Predict and track the poses in a video file or a live source, in bounded memory.

        Args:
            path: a local video file, a camera index, or the URL of a live stream.
            smooth: the filter for the keypoints. True selects `OneEuro()`, and False disables it.
            min_score: the minimum score of a pose that starts a track, in [0, 1].
            max_gap: the time for which an unmatched track keeps its ID, in [0, 60] seconds.
                The default is 1.
            instance_count: as in `Tracker`. Unless `max_gap` is given, the default is the model's
                `max_people`, if a user has set that below 30.
            detection_interval: for a top-down model without `boxes`, the largest number of frames
                from one run of the detector to the next. In between, boxes follow the poses.
            boxes: as in `__call__` for one image. The same boxes apply to every frame.
            box_format: as in `__call__`.

        Yields:
            Each frame with its tracked poses, in order. A live source gives its newest frame, and
            drops those that arrived since the previous one.

        Raises:
            InputError: if an argument is invalid, or the source is unreadable. For a corrupt one,
                it is raised after the frames that precede the corruption have been yielded.
        """
        from crnet_jax.video.frames import track_video_poses
        from crnet_jax.video.live import LiveSource, parse_video_source
        from crnet_jax.video.tracking import Tracker

        source = parse_video_source(path)
        check_range("detection_interval", detection_interval, 1)
        self._prepare_inference(boxes)
        parsed_boxes = parse_box_argument(boxes, box_format)
        predict_poses = functools.partial(
            self._predict_frames,
            boxes=parsed_boxes,
            detection_interval=detection_interval,
            is_live=isinstance(source, LiveSource),
        )
        if instance_count is None and max_gap is None:
            instance_count = self.config.decoder.known_instance_count
        tracker = Tracker(smooth, min_score, 1.0 if max_gap is None else max_gap, instance_count)
        return track_video_poses(source, predict_poses, tracker)

    def apply(
        self, variables: Variables, image: ArrayLike, boxes: ArrayLike | None = None
    ) -> PoseArrays:
        """Predict the poses in one image, as a pure function that supports `jit` and `vmap`.

        Args:
            variables: the weights, such as `self.variables`.
            image: (H, W, 3) RGB uint8, of any size.
            boxes: for a top-down model, (N, 4): left, top, right and bottom in pixels, with N >= 1.
                A bottom-up model requires None.

        Returns:
            Keypoints (P, K, 2) in image coordinates, keypoint scores (P, K) and scores (P,). A
            bottom-up model returns `max_people` slots in descending order of score, with zeros in
            the empty ones. A top-down model returns one pose per box, in order and without NMS.

        Raises:
            InputError: if `image` or `boxes` is invalid, or the model has no trained head.
        """
        self._check_trained_head()
        image = jnp.asarray(image)
        check_input(
            image.dtype == jnp.uint8 and image.shape[2:] == (3,),
            f"image must be uint8 of the shape (H, W, 3), got {image.dtype} of {image.shape}",
        )
        box_array = None if boxes is None else jnp.asarray(boxes, jnp.float32)
        return self._pipeline.apply(variables, image, box_array)

    def preprocess(
        self, image: ImageLike, boxes: Any = None, box_format: BoxFormat = "xyxy"
    ) -> jax.Array:
        """Convert an image to the input of `forward`.

        Args:
            image: a path, a PIL image or an RGB uint8 array.
            boxes: as in `__call__`.
            box_format: as in `__call__`.

        Returns:
            (N, H, W, 3) normalized float32: the letterboxed image or its tiles for a bottom-up
            model, and the crop of each box for a top-down model.

        Raises:
            InputError: as in `__call__`.
        """
        self._prepare_inference(boxes)
        parsed_boxes = parse_box_argument(boxes, box_format)
        request = self._create_request(image, parsed_boxes, store_thumbnail=False)
        if request.inputs:
            pixels = np.stack([network_input.pixels for network_input in request.inputs])
        else:
            pixels = np.empty((0, *self.config.preprocessing.input_shape, 3))
        return normalize_images(pixels, self.config.preprocessing)

    def forward(self, images: jax.Array) -> NetworkOutputs:
        """Run only the network, without test-time augmentation or decoding. It supports `jit`.

        Args:
            images: (N, H, W, 3) normalized floats, as returned by `preprocess`.

        Returns:
            The head's outputs: `heatmaps`, each (N, H / stride, W / stride, K) from coarse to fine,
            and `tags`, which are (N, H/4, W/4, K) or None. Other methods have their own outputs.

        Raises:
            InputError: if `images` has another shape, or H or W is not a multiple of
                `config.size_multiple`.
        """
        return _apply_network(self._pipeline.network, self.variables, images)

    def gates(self, images: jax.Array) -> dict[str, jax.Array]:
        """Run the network, and return the gate of each CFEM.

        Args:
            images: as in `forward`.

        Returns:
            The gates (N, h, w, C) by module path, or an empty dictionary for a network without
            CFEM. A value of 1 selects the global features, and 0 the local features.

        Raises:
            InputError: as in `forward`.
        """
        _, state = self._pipeline.network.apply(self.variables, images, mutable="intermediates")
        intermediates = flatten_variables(state.get("intermediates", {}))
        return {
            path.removesuffix("/gate"): values[0]
            for path, values in intermediates.items()
            if path.endswith("/gate")
        }

    def _get_default_batch_size(self, streaming: bool) -> int:
        has_accelerator = runtime.has_accelerator()
        return self._mesh.size * self._pipeline.get_device_batch_size(has_accelerator, streaming)

    def _check_trained_head(self) -> None:
        check_input(
            not self.config.trunk_only,
            "this model is an image classifier's backbone without a trained head, so it cannot "
            "predict poses; pass it to `crnet train --init`",
        )

    def _prepare_inference(self, boxes: object) -> None:
        self._check_trained_head()
        self._pipeline.prepare_boxes(has_boxes=boxes is not None)

    def _run_request(self, request: InferenceRequest[Poses]) -> Poses:
        """Return the poses of one image, with the lowest latency."""
        batch_size = min(self.batch_size, self._get_default_batch_size(streaming=False))
        [(_, poses)] = run_requests([(0, request)], self._dispatch_batch, batch_size, max_pending=1)
        return poses

    def _predict_frames(
        self,
        images: Iterable[np.ndarray],
        boxes: ImageBoxes,
        detection_interval: int,
        is_live: bool,
    ) -> Iterator[Poses]:
        """Return the poses of consecutive frames. If `is_live`, no frame is read ahead."""
        pipeline = self._pipeline
        if isinstance(pipeline, TopDownPipeline) and boxes is None and detection_interval > 1:

            def predict_poses(image: np.ndarray, detections: np.ndarray) -> Poses:
                context = RenderContext.from_input(image, image, self.config, False)
                request = pipeline.create_request_from_detections(image, detections)
                return self._run_request(self._attach_context(request, context))

            return predict_with_propagated_boxes(
                images, pipeline.detector, predict_poses, detection_interval
            )
        if is_live:
            return (
                self._run_request(self._create_request(image, boxes, False)) for image in images
            )
        items = zip(images, itertools.repeat(boxes))
        requests = self._stream_requests(
            items, on_error=None, has_boxes=boxes is not None, store_thumbnails=False
        )
        max_pending = min(_MAX_PENDING_FRAME_BATCHES * self.batch_size, _MAX_PENDING_FRAMES)
        results = run_requests(requests, self._dispatch_batch, self.batch_size, max_pending)
        return (poses for _, poses in results)

    def _stream_poses(
        self,
        images: Iterable[ImageLike],
        on_error: Callable[[InputError], object] | None,
        boxes: Iterable[Any] | None,
        box_format: BoxFormat,
        store_thumbnails: bool,
    ) -> Iterator[tuple[int, Poses]]:
        self._prepare_inference(boxes)
        items = zip_images_and_boxes(images, boxes, box_format)
        requests = self._stream_requests(items, on_error, boxes is not None, store_thumbnails)
        max_pending = _MAX_PENDING_IMAGE_BATCHES * self.batch_size
        return run_requests(requests, self._dispatch_batch, self.batch_size, max_pending)

    def _stream_requests(
        self,
        items: Iterable[tuple[ImageLike, ImageBoxes]],
        on_error: Callable[[InputError], object] | None,
        has_boxes: bool,
        store_thumbnails: bool,
    ) -> Iterator[tuple[int, InferenceRequest[Poses]]]:
        """Yield the index and request of each readable image. Any detector runs in batches."""
        pipeline = self._pipeline
        if has_boxes or not isinstance(pipeline, TopDownPipeline):
            return map_inputs(
                lambda item: self._create_request(*item, store_thumbnails), items, on_error
            )

        def create_detector_request(source: ImageLike) -> InferenceRequest[_DetectedImage]:
            image = read_image(source)
            context = RenderContext.from_input(source, image, self.config, store_thumbnails)
            inputs, to_boxes = pipeline.detector.create_request(image)
            return InferenceRequest(inputs, lambda results: (image, to_boxes(results), context))

        def create_pose_request(
            item: tuple[int, _DetectedImage],
        ) -> tuple[int, InferenceRequest[Poses]]:
            index, (image, boxes, context) = item
            request = pipeline.create_request_from_detections(image, boxes)
            return index, self._attach_context(request, context)

        requests = map_inputs(create_detector_request, (source for source, _ in items), on_error)
        detected_images = pipeline.detector.run_requests(requests, self.batch_size)
        return map_in_threads(create_pose_request, detected_images)

    def _create_request(
        self, source: ImageLike, boxes: ImageBoxes, store_thumbnail: bool
    ) -> InferenceRequest[Poses]:
        image = read_image(source)
        if isinstance(boxes, str):  # `WHOLE_IMAGE`
            boxes = parse_boxes([0, 0, image.shape[1], image.shape[0]])
        context = RenderContext.from_input(source, image, self.config, store_thumbnail)
        try:
            request = self._pipeline.create_request(image, boxes)
        except InputError as error:
            if context.file is None:
                raise
            raise InputError(f"{source}: {error}") from error
        return self._attach_context(request, context)

    def _attach_context(
        self, request: InferenceRequest[Poses], context: RenderContext
    ) -> InferenceRequest[Poses]:
        inputs, to_poses = request
        return InferenceRequest(
            inputs, lambda results: self._finalize_poses(to_poses(results), context)
        )

    def _finalize_poses(self, poses: Poses, context: RenderContext) -> Poses:
        if poses.reached_max_people and self.warn_at_max_people:
            self.warn_at_max_people = False
            image_name = "an image" if context.file is None else context.file
            logger.warning(
                f"the confident poses in {image_name} reach the limit of "
                f"max_people={self.config.decoder.max_people}, so instances may be missing; if it "
                "can have more, raise --max-people (max_people in Python)"
            )
        return replace(poses, scene=context)

    def _dispatch_batch(self, batch: NetworkInput) -> PoseArrays:
        sharded_batch = jax.device_put(batch, runtime.get_batch_sharding(self._mesh))
        predict = compile_predict_function(self._pipeline.network, self._mesh)
        return predict(self.variables, sharded_batch)


def check_runtime_options(batch_size: int | None, precision: Precision) -> None:
    """Raise `InputError` if one of these arguments of `Estimator` is invalid."""
    check_input(
        batch_size is None or batch_size >= 1, f"batch_size must be at least 1, got {batch_size}"
    )
    precisions = get_args(Precision)
    check_input(
        isinstance(precision, str) and precision in precisions,
        f"precision must be one of {', '.join(map(repr, precisions))}, got {precision!r}",
    )
