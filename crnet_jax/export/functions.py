"""The functions that a model can be exported as: from images to poses, or the network alone."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.export
import numpy as np

from crnet_jax.errors import check_input
from crnet_jax.geometry import Shape
from crnet_jax.inference.estimator import Estimator
from crnet_jax.models.interface import NetworkOutputs, normalize_images
from crnet_jax.models.network import build_network

type BatchSize = int | Literal["dynamic"]


class ExportFunction(NamedTuple):
    """A function that closes over its weights."""

    function: Callable[..., dict[str, jax.Array]]
    """It returns a plain dict, so that loading it needs no type of this package."""
    signature: dict[str, jax.ShapeDtypeStruct]
    """The shape and dtype of each input by name, in argument order."""


def create_pose_function(
    estimator: Estimator, image_shape: Shape, box_count: int, batch_size: BatchSize | None = None
) -> ExportFunction:
    """Return `Estimator.apply`.

    Args:
        estimator: The model to export.
        image_shape: The (height, width) of the input `image`, which is uint8 (H, W, 3).
        box_count: The number of `boxes`, which are float32 (box_count, 4), if the model takes them.
        batch_size: The size of a leading axis on all inputs and outputs. None adds no axis.
    """
    variables = jax.device_get(estimator.variables)

    def predict_poses(*inputs: jax.Array) -> dict[str, jax.Array]:
        return estimator.apply(variables, *inputs)._asdict()

    batch_shape = () if batch_size is None else _get_batch_shape(batch_size)
    signature = {"image": jax.ShapeDtypeStruct((*batch_shape, *image_shape, 3), np.uint8)}
    if estimator.config.requires_boxes:
        signature["boxes"] = jax.ShapeDtypeStruct((*batch_shape, box_count, 4), np.float32)
    return ExportFunction(jax.vmap(predict_poses) if batch_shape else predict_poses, signature)


def create_network_function(
    estimator: Estimator, image_shape: Shape, batch_size: BatchSize = 1
) -> ExportFunction:
    """Return the normalization and `Estimator.forward`, for `image`: float32 RGB in [0, 255].

    The arguments are those of `create_pose_function`. The outputs are `heatmaps`, and if the head
    has them, `fine_heatmaps` and `tags`. Calling it raises `InputError` for another head.
    """
    variables, config = jax.device_get(estimator.variables), estimator.config
    network = build_network(config, estimator.dtype)

    def run_network(images: jax.Array) -> dict[str, jax.Array]:
        outputs: Any = network.apply(variables, normalize_images(images, config.preprocessing))
        check_input(
            isinstance(outputs, NetworkOutputs),
            f"the network of the method {config.method} cannot be exported alone, because its "
            "outputs are not plain heatmaps; export the whole model",
        )
        maps = dict(zip(("heatmaps", "fine_heatmaps"), outputs.heatmaps, strict=False))
        return maps if outputs.tags is None else maps | {"tags": outputs.tags}

    shape = *_get_batch_shape(batch_size), *image_shape, 3
    return ExportFunction(run_network, {"image": jax.ShapeDtypeStruct(shape, np.float32)})


def _get_batch_shape(batch_size: BatchSize) -> tuple[Any, ...]:
    return tuple(jax.export.symbolic_shape("batch")) if batch_size == "dynamic" else (batch_size,)
