"""Device collectives, for values that are large or are exchanged at every step."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from crnet_jax import runtime
from crnet_jax.distributed import messages

_ALIGNMENT_BYTES = 8  # Of each array in the packed buffer, so that 64-bit views are aligned.


def broadcast_arrays[T](tree: T) -> T:
    """Return the primary process's `tree` on every process, bit for bit.

    The call waits up to `messages.BARRIER_TIMEOUT_MS` for the other processes.

    Args:
        tree: A pytree of arrays of any NumPy or `ml_dtypes` dtype. Its structure, shapes and dtypes
            must be equal on all processes.

    Returns:
        A pytree of NumPy arrays, or `tree` itself in a single-process run.
    """
    if messages.get_process_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    arrays = [np.asarray(leaf) for leaf in leaves]
    # `broadcast_one_to_all` sums the source's values with zeros, in at most 32 bits. That is exact
    # for uint32 words, but would change -0.0, subnormal numbers and 64-bit values.
    words, offsets = _pack_arrays(arrays)
    messages.wait_at_barrier()  # The first collective times out if a process is minutes behind.
    words = multihost_utils.broadcast_one_to_all(words, is_source=messages.is_primary_process())
    received_arrays = [
        np.ndarray(array.shape, array.dtype, buffer=words, offset=offset)
        for array, offset in zip(arrays, offsets, strict=True)
    ]
    return jax.tree.unflatten(structure, received_arrays)


def all_reduce_max_async(
    get_local_values: Callable[[], Sequence[float]], mesh: Mesh
) -> Callable[[], Sequence[float]]:
    """Start an elementwise maximum over all processes, without waiting for its result.

    Work that is dispatched before the result is read keeps the devices busy.
    `multihost_utils.process_allgather` is not used because it blocks until the result arrives.

    Args:
        get_local_values: Returns this process's values, which are exchanged as float32. In a
            single-process run it is called only when the result is read.
        mesh: The data mesh, which spans the devices of all processes.

    Returns:
        A function that blocks until the maxima are available, and returns them.
    """
    if messages.get_process_count() == 1:
        return get_local_values
    values = np.array(get_local_values(), np.float32)
    rows = jax.make_array_from_callback(
        (mesh.size, len(values)), runtime.get_batch_sharding(mesh), lambda _: values[None]
    )
    return _create_max_reduction(mesh)(rows).tolist


def _pack_arrays(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, list[int]]:
    """Return the bytes of `arrays` as one uint32 vector, and the byte offset of each array."""
    offsets = []
    byte_count = 0
    for array in arrays:
        offsets.append(byte_count)
        byte_count += math.ceil(array.nbytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
    buffer = np.zeros(byte_count, np.uint8)
    for array, offset in zip(arrays, offsets, strict=True):
        buffer[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    return buffer.view(np.uint32), offsets


@functools.cache
def _create_max_reduction(mesh: Mesh) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(
        lambda rows: rows.max(axis=0), out_shardings=runtime.get_replicated_sharding(mesh)
    )
