"""Connects this process to the coordinator, from flags or from the cluster's environment."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax

from crnet_jax.distributed import messages
from crnet_jax.distributed.clusters import detect_cluster
from crnet_jax.distributed.failure import propagate_failures
from crnet_jax.errors import InputError, check_input
from crnet_jax.log import logger, suppress_logging

HEARTBEAT_SECONDS = 100
"""If a process sends no heartbeat for this long, JAX terminates the other processes."""


@contextmanager
def initialize_distributed(
    coordinator: str | None = None, process_count: int | None = None, process_id: int | None = None
) -> Iterator[None]:
    """Join a multi-process run, if there is one. Enter this before the first use of a device.

    In the block of a multi-process run, an exception terminates every process, stdout is
    redirected to stderr, and only the primary process logs. Without arguments, the run is detected
    from the environment.

    Args:
        coordinator: The HOST:PORT of process 0.
        process_count: The number of processes. 1 disables the detection.
        process_id: The index of this process, in [0, process_count).

    Raises:
        InputError: If the arguments are incomplete or invalid, or JAX's devices span processes
            that did not join the run.
    """
    platforms = jax.config.values["jax_platforms"] or ""
    arguments = get_initialize_arguments(
        coordinator, process_count, process_id, os.environ, platforms
    )
    if arguments is not None:
        if coordinator:
            logger.info(
                f"host {process_id} is waiting for all {process_count} hosts at {coordinator}"
            )
        # The preemption service would replace the SIGTERM handler. The training loop's own
        # all-reduce handles SIGTERM, and also SIGINT and errors.
        jax.config.update("jax_enable_preemption_service", False)
        jax.distributed.initialize(**arguments, heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
    if messages.get_process_count() == 1:
        _check_process_count()
        yield
        return
    with (
        _redirect_stdout_to_stderr(),
        propagate_failures(),
        suppress_logging(not messages.is_primary_process()),
    ):
        _check_process_count()
        _check_device_counts()
        yield


def get_initialize_arguments(
    coordinator: str | None,
    process_count: int | None,
    process_id: int | None,
    environment: Mapping[str, str],
    platforms: str,
) -> dict[str, Any] | None:
    """Return keyword arguments of `jax.distributed.initialize`, or None for a single process.

    Args:
        coordinator: The value of `--coordinator`.
        process_count: The value of `--num-processes`.
        process_id: The value of `--process-id`.
        environment: The environment variables, from which a cluster is detected if no flag is set.
            No network request is made.
        platforms: The `jax_platforms` setting.

    Raises:
        InputError: If only some of the flags are set, or one is invalid.
    """
    if process_count == 1 and not process_id:
        return None
    flags = {
        "--coordinator": coordinator,
        "--num-processes": process_count,
        "--process-id": process_id,
    }
    missing_flags = [flag for flag, value in flags.items() if value is None]
    if len(missing_flags) == len(flags):
        return detect_cluster(environment, platforms)
    if coordinator is None or process_count is None or process_id is None:
        raise InputError(
            "--coordinator, --num-processes and --process-id must be set together; "
            f"missing: {', '.join(missing_flags)}"
        )
    check_input(
        re.fullmatch(r".+:\d{1,5}", coordinator),
        f"--coordinator must have the form HOST:PORT, got {coordinator!r}",
    )
    check_input(process_count > 0, f"--num-processes must be positive, got {process_count}")
    check_input(
        0 <= process_id < process_count,
        f"--process-id must be in [0, {process_count - 1}], got {process_id}",
    )
    return {
        "coordinator_address": coordinator,
        "num_processes": process_count,
        "process_id": process_id,
        "cluster_detection_method": "deactivate",
    }


def _check_process_count() -> None:
    """Raise if JAX's devices span other processes, which the TPU runtime discovers itself."""
    check_input(
        jax.process_count() == messages.get_process_count(),
        f"JAX's devices span {jax.process_count()} processes, but this run joined "
        f"{messages.get_process_count()}. Start every host with --coordinator HOST:PORT, "
        f"--num-processes {jax.process_count()} and its --process-id",
    )


def _check_device_counts() -> None:
    devices_per_process = Counter(device.process_index for device in jax.devices())
    device_counts = sorted(set(devices_per_process.values()))
    check_input(
        len(device_counts) == 1,
        f"all hosts must have the same number of devices, got {device_counts}",
    )


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect the file descriptor: Gloo and NCCL log to stdout, which is reserved for results."""
    sys.stdout.flush()
    stdout_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(stdout_descriptor, 1)
        os.close(stdout_descriptor)
