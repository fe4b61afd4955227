"""JAX devices, meshes, shardings, precision and the compilation cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from crnet_jax.errors import InputError, summarize_error
from crnet_jax.io.files import get_cache_directory

_MAX_COMPILATION_CACHE_BYTES = 4 * 2**30


def enable_compilation_cache() -> None:
    """Enable JAX's persistent compilation cache, unless the user has configured its directory.

    It stays disabled in multi-process runs. JAX writes the cache only on process 0, and sharded GPU
    autotuning would block on a process that skipped compilation because of a cache hit.
    """
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.process_count() == 1:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "xla"))
        jax.config.update("jax_compilation_cache_max_size", _MAX_COMPILATION_CACHE_BYTES)


def has_accelerator() -> bool:
    """Return whether the default JAX backend is a GPU or TPU."""
    return jax.default_backend() != "cpu"


def get_compute_dtype(precision: str = "auto") -> DTypeLike:
    """Return the dtype named `precision`. "auto" is bfloat16 on an accelerator, else float32."""
    if precision == "auto":
        precision = "bfloat16" if has_accelerator() else "float32"
    return jnp.dtype(precision)


def create_data_mesh() -> Mesh:
    """Create a mesh of all devices with the single axis "data".

    Devices are ordered by process, so each host's shard of a batch is a contiguous range of rows.
    `jax.make_mesh` would reorder them, and it rejects GPUs on multiple nodes.
    """
    return _create_mesh(sorted(jax.devices(), key=lambda device: (device.process_index, device.id)))


def get_batch_shard_index() -> int:
    """Return the index of the contiguous batch shard that `create_data_mesh` gives this host."""
    return jax.local_devices()[0].process_index


def create_local_mesh() -> Mesh:
    """Create a mesh of this process's devices with the single axis "data"."""
    return _create_mesh(jax.local_devices())


def _create_mesh(devices: list[jax.Device]) -> Mesh:
    return Mesh(np.array(devices), ("data",), (AxisType.Auto,))


def round_up_to_multiple(number: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `number`."""
    return (number + multiple - 1) // multiple * multiple


def get_replicated_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Return the sharding that copies an array to every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh | AbstractMesh) -> NamedSharding:
    """Return the sharding that splits an array's first axis across the devices of `mesh`."""
    return NamedSharding(mesh, PartitionSpec("data"))


def replicate_arrays[T](tree: T, mesh: Mesh) -> T:
    """Replicate a pytree of arrays, which must be equal on all hosts, on every device of `mesh`.

    Unlike `jax.device_put`, this does not communicate to compare each array across hosts.
    """
    return jax.make_array_from_process_local_data(get_replicated_sharding(mesh), tree)


def describe_devices() -> str:
    """Return the count and kind of all devices, as in "4 x cpu of 2 hosts"."""
    description = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    if jax.process_count() > 1:
        description += f" of {jax.process_count()} hosts"
    return description


@contextmanager
def translate_oom_errors(hint: str) -> Iterator[None]:
    """Convert a device out-of-memory error inside the block to an `InputError`.

    Args:
        hint: the part of the message that says which setting to change.

    Raises:
        InputError: if a device runs out of memory. Other errors propagate unchanged.
    """
    try:
        yield
    except InputError:  # its message for a full disk also contains RESOURCE_EXHAUSTED
        raise
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises either on dispatch
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        cause = summarize_error(error)
        raise InputError(f"a device ran out of memory; {hint}. Cause: {cause}") from error
