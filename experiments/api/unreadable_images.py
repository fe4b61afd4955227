"""Records the images that could not be read during a training run."""

import threading

from crnet_jax import distributed
from crnet_jax.errors import escape_line
from crnet_jax.io.files import AnyPath, write_atomically
from crnet_jax.log import logger

_FILE_NAME = "unreadable_images.txt"


class UnreadableImages:
    """A read-error callback that logs each error once, and lists the errors in the workdir.

    Attributes:
        path: the list's file.
        messages: the errors so far, in order, including those from before a resume.
    """

    def __init__(self, workdir: AnyPath) -> None:
        self.path = workdir / _FILE_NAME
        self.messages: dict[str, None] = {}
        if distributed.is_primary_process() and self.path.is_file():
            self.messages = dict.fromkeys(self.path.read_text("utf-8").splitlines())
        self._pending_messages: list[str] = []
        self._lock = threading.RLock()  # the loader reports errors from another thread

    def __call__(self, message: str) -> None:
        """Log and record the read error `message`, unless it is already recorded."""
        message = escape_line(message)
        with self._lock:
            if message not in self.messages:
                self.messages[message] = None
                self._pending_messages.append(message)
                logger.warning(f"skipping the unreadable image {message}")

    def write(self) -> None:
        """Write every process's errors from the primary process. All processes must call it."""
        with self._lock:
            pending_messages, self._pending_messages = self._pending_messages, []
            per_process = distributed.gather_to_primary(pending_messages, list[str])
            new_messages = [message for messages in per_process for message in messages]
            for message in new_messages:
                self(message)
            if new_messages:
                text = "".join(f"{message}\n" for message in self.messages)
                write_atomically(self.path, text.encode())
