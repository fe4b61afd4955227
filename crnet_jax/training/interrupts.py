"""Defers SIGINT and SIGTERM, so that a run can save a checkpoint before it exits."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_interrupts() -> Iterator[Callable[[], bool]]:
    """Record SIGINT and SIGTERM inside the block, instead of handling them.

    A second SIGINT is handled immediately. A second SIGTERM is not, because schedulers send one
    to the process and one to its process group. Outside the main thread, no signal is deferred.

    Yields:
        A function that returns whether a signal has been received.
    """
    received_signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    signal_numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)
        if signal_number == signal.SIGINT:
            signal.signal(signal.SIGINT, previous_handlers[signal.SIGINT])

    for signal_number in signal_numbers:
        signal.signal(signal_number, record_signal)
    try:
        yield lambda: bool(received_signals)
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
