"""Copies batches to the devices on a thread, so that a blocked loader cannot hang the run."""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, Self

import jax
from jax.sharding import Mesh

from crnet_jax import runtime
from crnet_jax.errors import check_input

LOADER_TIMEOUT_SECONDS = 300
_JOIN_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.005


class DevicePrefetcher:
    """A context manager that shards batches over the devices before they are needed.

    Args:
        batches: this process's shard of each batch. The prefetcher closes the generator.
        batch_count: the number of batches to read.
        mesh: the devices of all processes.
    """

    def __init__(self, batches: Generator[Any], batch_count: int, mesh: Mesh) -> None:
        self.input_wait_seconds = 0.0
        """The accumulated time for which the devices were idle, waiting for a batch."""
        self._queue: queue.Queue[Any] = queue.Queue(maxsize=1)
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._fill_queue, args=[batches, batch_count, mesh], daemon=True
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._closed.set()
        with suppress(queue.Empty):
            self._queue.get_nowait()  # unblocks the thread's `put`
        self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def get_next_batch(
        self, are_devices_idle: Callable[[], bool], should_cancel: Callable[[], bool]
    ) -> Any:
        """Wait for the next batch. An exception of the loader is raised here.

        Args:
            are_devices_idle: polled while waiting, to accumulate `input_wait_seconds`.
            should_cancel: polled while waiting.

        Returns:
            The batch as global arrays, or None if `should_cancel` returned true first.

        Raises:
            InputError: if no batch arrives within `LOADER_TIMEOUT_SECONDS`.
        """
        start_time = last_poll_time = time.monotonic()
        while True:
            try:
                batch = self._queue.get(timeout=_POLL_INTERVAL_SECONDS)
            except queue.Empty:
                now = time.monotonic()
                if are_devices_idle():
                    self.input_wait_seconds += now - last_poll_time
                last_poll_time = now
            else:
                if isinstance(batch, Exception):
                    raise batch
                return batch
            if should_cancel():
                return None
            check_input(
                now - start_time < LOADER_TIMEOUT_SECONDS,
                f"the loader timed out, with no batch for {LOADER_TIMEOUT_SECONDS} s; check the "
                "dataset's disk or bucket, or try fewer --workers",
            )

    def _fill_queue(self, batches: Generator[Any], batch_count: int, mesh: Mesh) -> None:
        batch_sharding = runtime.get_batch_sharding(mesh)
        with closing(batches):
            try:
                for batch in itertools.islice(batches, batch_count):
                    self._queue.put(jax.make_array_from_process_local_data(batch_sharding, batch))
                    if self._closed.is_set():
                        return
            except Exception as error:
                self._queue.put(error)
