"""Exchanges small values between processes through the coordinator's key-value store.

Calls block for up to `BARRIER_TIMEOUT_MS` (1 hour), so they tolerate process skew that would time
out the device collectives of `jax.experimental.multihost_utils`. All processes must make the same
calls in the same order, from one thread.
"""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np
from jax._src.distributed import global_state  # JAX has no public API for the key-value store.

from crnet_jax.errors import check_input
from crnet_jax.settings import find_differences
from crnet_jax.threads import map_in_threads

BARRIER_TIMEOUT_MS = 3600 * 1000
"""The longest wait for a process that is alive. The heartbeat detects a dead one sooner."""

_unique_keys = (f"crnet/{index}" for index in itertools.count())


def get_process_count() -> int:
    """Return the number of processes that joined the coordinator, or 1 without a coordinator."""
    return global_state.num_processes


def get_process_index() -> int:
    """Return this process's index at the coordinator. On TPUs, `jax.process_index()` may differ."""
    return global_state.process_id


def is_primary_process() -> bool:
    """Return whether this is the coordinator's process 0."""
    return get_process_index() == 0


def get_coordinator_client() -> Any:
    """Return JAX's `DistributedRuntimeClient`, or None without a coordinator."""
    return global_state.client


def get_local_shard[T](items: Sequence[T]) -> Sequence[T]:
    """Return this process's part of `items`, which are assigned to the processes round-robin."""
    return items[get_process_index() :: get_process_count()]


def wait_at_barrier() -> None:
    """Block until every process has made this call."""
    if get_process_count() > 1:
        get_coordinator_client().wait_at_barrier(next(_unique_keys), BARRIER_TIMEOUT_MS)


def broadcast_from_primary(compute_value: Callable[[], Any], value_type: Any) -> Any:
    """Compute a value on the primary process, and return it on every process.

    Args:
        compute_value: Called only on the primary process.
        value_type: The type as which msgspec decodes the value. It may contain NumPy arrays.
    """
    if get_process_count() == 1:
        return compute_value()
    key = next(_unique_keys)
    if is_primary_process():
        _send_value(key, compute_value())
    return _receive_value(key, value_type)


def gather_to_primary[T](value: T, value_type: Any) -> list[T]:
    """Collect one value from each process on the primary process.

    Args:
        value: This process's value.
        value_type: The type as which msgspec decodes a value. It may contain NumPy arrays.

    Returns:
        The values in process order on the primary process, and an empty list on the others.
    """
    key = next(_unique_keys)
    if not is_primary_process():
        _send_value(f"{key}/{get_process_index()}", value)
        return []
    peer_values = [
        _receive_value(f"{key}/{process_index}", value_type)
        for process_index in range(1, get_process_count())
    ]
    if peer_values:
        get_coordinator_client().key_value_delete(key)
    return [value, *peer_values]


def map_across_processes[T, R](
    function: Callable[[T], R], items: Sequence[T], result_type: Any
) -> list[R]:
    """Apply `function` to `items`, with each process computing its shard on threads.

    Args:
        function: Maps one item to its result.
        items: The same sequence on every process.
        result_type: The type as which msgspec decodes one result.

    Returns:
        All results in the order of `items`, on every process.
    """
    local_results = list(map_in_threads(function, get_local_shard(items)))
    shards = gather_to_primary(local_results, list[result_type])

    def interleave_shards() -> list[R]:
        return [shards[index % len(shards)][index // len(shards)] for index in range(len(items))]

    return broadcast_from_primary(interleave_shards, list[result_type])


def check_same_settings(settings: dict[str, Any]) -> None:
    """Check that this process has the same JSON-serializable `settings` as the primary process.

    Processes with different settings would deadlock or combine incompatible results.

    Raises:
        InputError: If a setting differs. The message gives both values.
    """
    if get_process_count() == 1:
        return
    local_json = msgspec.json.encode(settings)
    primary_settings = msgspec.json.decode(broadcast_from_primary(lambda: local_json, bytes))
    differences = [
        f"{name} is {local_value} here and {primary_value} on host 0"
        for name, primary_value, local_value in find_differences(primary_settings, settings)
    ]
    check_input(
        not differences,
        f"all hosts must have the same command and data, but {'; '.join(differences)}",
    )
    wait_at_barrier()


def _send_value(key: str, value: Any) -> None:
    content = msgspec.msgpack.encode(value, enc_hook=_encode_array)
    get_coordinator_client().key_value_set_bytes(key, content)


def _receive_value(key: str, value_type: Any) -> Any:
    content = get_coordinator_client().blocking_key_value_get_bytes(key, BARRIER_TIMEOUT_MS)
    return msgspec.msgpack.decode(content, type=value_type, dec_hook=_decode_array)


def _encode_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_array(_array_type: type, content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))
