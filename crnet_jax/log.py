"""The `crnet_jax` logger. It writes to stderr, so that stdout holds only results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from crnet_jax.errors import escape_lines

# Markup and emoji codes are disabled because messages contain users' file names. Without
# `force_terminal`, rich treats a pipe as a terminal under FORCE_COLOR, which notebooks set.
stderr_console = Console(
    stderr=True,
    force_terminal=bool(sys.stderr and sys.stderr.isatty()),
    markup=False,
    emoji=False,
    highlight=False,
)


class _ConsoleHandler(logging.Handler):
    """Prints records above any active progress bar, with control characters escaped."""

    def emit(self, record: logging.LogRecord) -> None:
        stderr_console.print(escape_lines(self.format(record)), soft_wrap=True)


logger = logging.getLogger("crnet_jax")
logger.addHandler(_ConsoleHandler())
logger.propagate = False  # absl adds a root handler, which would print each record again
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


@contextmanager
def suppress_logging(is_suppressed: bool) -> Iterator[None]:
    """Hide log records and progress bars inside the block, if `is_suppressed`."""
    stderr_console.quiet = is_suppressed
    try:
        yield
    finally:
        stderr_console.quiet = False
