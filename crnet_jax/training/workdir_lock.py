"""Gives one process exclusive use of a workdir, with a file lock on disk or a lease in a bucket."""

import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from crnet_jax.errors import check_input
from crnet_jax.io.files import AnyPath, acquire_file_lock
from crnet_jax.log import logger

RENEWAL_SECONDS = 10.0
_MAX_MISSED_RENEWALS = 6  # the lease expires after this many
_LOCK_FILE = ".lock"


@contextmanager
def lock_workdir(workdir: AnyPath) -> Iterator[Callable[[], None]]:
    """Hold the lock of `workdir` inside the block.

    Yields:
        A function to call before each write. It raises `InputError` if the lease has expired and
        another process has acquired it.

    Raises:
        InputError: if another process holds the lock.
    """
    error_message = f"{workdir}: another process is training in this workdir"
    if isinstance(workdir, Path):
        with acquire_file_lock(workdir / _LOCK_FILE, error_message):
            yield lambda: None
        return
    lease = _Lease(str(workdir / _LOCK_FILE), error_message)
    stop_event = threading.Event()

    def renew_lease() -> None:
        while not stop_event.wait(RENEWAL_SECONDS / 4):
            with suppress(Exception):  # the next write retries, and reports the error
                lease.renew_if_due()

    lease.acquire()
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        yield lease.renew_if_due
    finally:
        stop_event.set()
        renewal_thread.join(RENEWAL_SECONDS)
        with suppress(Exception):  # a lease that is not released expires
            lease.release()


class _Lease:
    """A bucket object that its holder rewrites periodically, with a generation precondition.

    A waiting process polls the object's generation, so the hosts' clocks need not agree.
    """

    def __init__(self, url: str, error_message: str) -> None:
        from google.cloud import storage

        bucket_name, _, self._object_name = url.removeprefix("gs://").partition("/")
        self._bucket = storage.Client(project=None).bucket(bucket_name)
        self._error_message = error_message
        self._holder_id = f"{socket.gethostname()} {uuid.uuid4()}"
        self._generation = 0  # 0 means that the object does not exist
        self._last_renewal_time = 0.0
        self._renewal_lock = threading.Lock()

    def acquire(self) -> None:
        """Wait for an existing lease to expire or be released. Raise if its holder renews it."""
        self._generation = self._read_generation()
        lease_timeout_seconds = _MAX_MISSED_RENEWALS * RENEWAL_SECONDS
        if self._generation:
            logger.info(
                f"the workdir is locked; waiting up to {lease_timeout_seconds:g} s for the lease "
                "to expire"
            )
        deadline = time.monotonic() + lease_timeout_seconds
        while self._generation and time.monotonic() < deadline:
            time.sleep(RENEWAL_SECONDS / 10)
            generation = self._read_generation()
            check_input(generation in (0, self._generation), self._error_message)
            self._generation = generation
        self.renew_if_due()

    def renew_if_due(self) -> None:
        """Rewrite the object after `RENEWAL_SECONDS`. Raise if another process has written it."""
        from google.api_core.exceptions import PreconditionFailed

        with self._renewal_lock:
            now = time.time()  # unlike the monotonic clock, it advances during a suspend
            if 0 <= now - self._last_renewal_time < RENEWAL_SECONDS:
                return
            blob = self._bucket.blob(self._object_name)
            try:
                blob.upload_from_string(self._holder_id, if_generation_match=self._generation)
            except PreconditionFailed:
                # An earlier upload of this process may have succeeded, with its response lost.
                blob = self._bucket.get_blob(self._object_name)
                is_holder = blob is not None and blob.download_as_text() == self._holder_id
                check_input(is_holder, self._error_message)
            self._generation = blob.generation
            self._last_renewal_time = now

    def release(self) -> None:
        """Delete the object, unless another process has written it."""
        self._bucket.blob(self._object_name).delete(if_generation_match=self._generation)

    def _read_generation(self) -> int:
        blob = self._bucket.get_blob(self._object_name)
        return blob.generation if blob else 0
