"""Propagates the failure of one process, so that every process prints its cause and exits.

The main thread of a peer may be blocked in a collective, which cannot be interrupted, so a
watchdog thread terminates the process.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import jax

from crnet_jax.distributed import messages
from crnet_jax.errors import InputError, TrainingInterrupted, escape_lines, summarize_error

_EXIT_STATUS_KEY = "crnet/exit_status"  # Holds `_STATUS_OK` or the message of the first failure.
_SHUTDOWN_BARRIER_KEY = "crnet/shutdown"
_STATUS_OK = "ok"
_MAX_WAIT_MS = 2**31 - 1  # 24 days, after which the watchdog waits again.
_SHUTDOWN_TIMEOUT_SECONDS = 10
_PEER_LOST_MESSAGE = "another host has died or cannot be reached; restart all hosts to resume"


@contextmanager
def propagate_failures() -> Iterator[None]:
    """Terminate every process with exit status 1 if the block raises on any of them.

    Raises:
        TrainingInterrupted: If the block raises it, which it must do on all processes. No other
            exception leaves the block.
    """
    watchdog = threading.Thread(target=_watch_exit_status, daemon=True)
    watchdog.start()
    client = messages.get_coordinator_client()
    interruption = None
    try:
        try:
            yield
        except TrainingInterrupted as error:
            interruption = error
        messages.wait_at_barrier()
        if messages.is_primary_process():
            client.key_value_set(_EXIT_STATUS_KEY, _STATUS_OK)
    except BaseException as error:
        message = f"host {messages.get_process_index()}: {_describe_error(error)}"
        # The key can be set only once, so every process reports the first failure.
        with suppress(jax.errors.JaxRuntimeError):
            client.key_value_set(_EXIT_STATUS_KEY, message.encode(errors="replace").decode())
        watchdog.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)
        _exit_with_error(message)
    watchdog.join()
    if interruption is not None:
        raise interruption


def _describe_error(error: BaseException) -> str:
    """Return a message for `error`, and print its traceback if it is unexpected."""
    if isinstance(error, InputError | OSError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "interrupted"
    if any(library in str(error) for library in ("Gloo", "NCCL", "Coordination")):
        return f"{_PEER_LOST_MESSAGE}. Cause: {summarize_error(error)}"
    traceback.print_exception(error)
    return repr(error)


def _watch_exit_status() -> None:
    """Block until the exit status is set, and terminate this process if it is a failure."""
    client = messages.get_coordinator_client()
    exit_status = None
    while exit_status is None:
        try:
            exit_status = client.blocking_key_value_get(_EXIT_STATUS_KEY, _MAX_WAIT_MS)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                _exit_with_error(f"host {messages.get_process_index()}: {_PEER_LOST_MESSAGE}")
    if exit_status != _STATUS_OK:
        _exit_with_error(exit_status, wait_for_peers=True)


def _exit_with_error(message: str, wait_for_peers: bool = False) -> NoReturn:
    try:
        print(f"crnet: error: {escape_lines(message)}", file=sys.stderr, flush=True)
        if wait_for_peers:
            # The primary process serves the key-value store, which its peers must still read.
            messages.get_coordinator_client().wait_at_barrier(
                _SHUTDOWN_BARRIER_KEY, _SHUTDOWN_TIMEOUT_SECONDS * 1000
            )
            if messages.is_primary_process():
                time.sleep(1)  # JAX aborts the peers if the coordinator exits before them.
    finally:
        os._exit(1)
