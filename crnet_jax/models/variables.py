"""The shapes, initial values and checksum of a network's variables."""

import functools
import zlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from crnet_jax.errors import InputError
from crnet_jax.geometry import Shape
from crnet_jax.layers.initializers import InitializerBox, record_initializers
from crnet_jax.models.interface import Variables

_MAX_ERRORS_PER_TYPE = 3


def get_variable_shapes(network: nn.Module, input_shape: Shape) -> dict[str, tuple[int, ...]]:
    """Return the shape of each variable of `network` for images of `input_shape`, by path.

    An example of a path is `params/trunk/stem/conv1/conv/kernel`.
    """
    abstract_variables = nn.unbox(_trace_init(network, input_shape))
    return {path: variable.shape for path, variable in abstract_variables.items()}


@functools.cache
def _trace_init(network: nn.Module, input_shape: Shape) -> Variables:
    """Return the abstract result of `network.init`, by path."""
    images = jax.ShapeDtypeStruct((1, *input_shape, 3), jnp.float32)
    with record_initializers(True):
        return flatten_variables(
            jax.eval_shape(lambda x: network.init(jax.random.key(0), x), images)
        )


def check_shapes(
    tensors: dict[str, np.ndarray], expected: dict[str, tuple[int, ...]], message_prefix: str
) -> None:
    """Check that `tensors` has exactly the names and shapes of `expected`.

    Raises:
        InputError: if it does not. After `message_prefix`, the message lists up to three tensors
            with each type of error: mismatched shape, missing and unexpected.
    """
    mismatched = [
        f"{name} has the shape {tensors[name].shape}, not {shape}"
        for name, shape in expected.items()
        if name in tensors and tensors[name].shape != shape
    ]
    missing = [f"{name} is missing" for name in expected if name not in tensors]
    unexpected = [f"{name} is not part of the network" for name in tensors if name not in expected]

    details, omitted_count = [], 0
    for errors in (mismatched, missing, unexpected):
        details += errors[:_MAX_ERRORS_PER_TYPE]
        omitted_count += len(errors[_MAX_ERRORS_PER_TYPE:])
    if omitted_count:
        details.append(f"and {omitted_count} more")
    if details:
        raise InputError(f"{message_prefix}: {'; '.join(details)}")


def initialize_variables(network: nn.Module, seed: int, input_shape: Shape) -> Variables:
    """Run the initializer of every variable of `network`.

    A `HostInitializer` runs in NumPy. `network.init` is compiled only for the other variables.

    Args:
        network: a module that takes images (N, H, W, 3).
        seed: the seed of both the NumPy and the JAX random number generator.
        input_shape: H and W, on which the shapes of variables may depend.

    Returns:
        Nested dictionaries of NumPy arrays, by collection.
    """
    abstract_variables = _trace_init(network, input_shape)
    boxes = {
        path: variable
        for path, variable in abstract_variables.items()
        if isinstance(variable, InitializerBox) and not variable.is_stacked
    }
    rng = np.random.default_rng(seed)
    sample_normal = functools.partial(rng.standard_normal, dtype=np.float32)
    values = {
        path: box.initializer.sample(sample_normal, box.value.shape) for path, box in boxes.items()
    }
    for path, box in boxes.items():
        value = box.initializer.postprocess(rng.standard_normal, values[path])
        values[path] = value.astype(box.value.dtype)

    def initialize_remaining_variables(key: jax.Array) -> Variables:
        variables = flatten_variables(nn.unbox(network.init(key, jnp.zeros((1, *input_shape, 3)))))
        return {path: value for path, value in variables.items() if path not in boxes}

    if len(boxes) < len(abstract_variables):
        values |= jax.device_get(jax.jit(initialize_remaining_variables)(jax.random.key(seed)))
    return unflatten_variables({path: values[path] for path in abstract_variables})


def compute_checksum(tree: object) -> int:
    """Return the CRC-32 of the bytes of all arrays in the pytree `tree`."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


def flatten_variables(variables: Variables) -> Variables:
    """Convert nested dictionaries to one dictionary whose keys are paths, separated by `/`."""
    return traverse_util.flatten_dict(variables, sep="/")


def unflatten_variables(flat_variables: Variables) -> Variables:
    """Convert the result of `flatten_variables` back to nested dictionaries."""
    return traverse_util.unflatten_dict(flat_variables, sep="/")
