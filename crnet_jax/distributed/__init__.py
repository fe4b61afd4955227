"""Multi-process runs. Messages to the user call a process a host.

The coordinator's process 0 is the primary process, and only it logs and accesses the workdir. In a
single-process run, no function of this package communicates.
"""

from crnet_jax.distributed.arrays import all_reduce_max_async, broadcast_arrays
from crnet_jax.distributed.launch import initialize_distributed
from crnet_jax.distributed.messages import (
    broadcast_from_primary,
    check_same_settings,
    gather_to_primary,
    get_local_shard,
    get_process_count,
    is_primary_process,
    map_across_processes,
    wait_at_barrier,
)

__all__ = [
    "all_reduce_max_async",
    "broadcast_arrays",
    "broadcast_from_primary",
    "check_same_settings",
    "gather_to_primary",
    "get_local_shard",
    "get_process_count",
    "initialize_distributed",
    "is_primary_process",
    "map_across_processes",
    "wait_at_barrier",
]
