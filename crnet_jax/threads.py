"""Thread pools that overlap host work with device computation."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_THREADS = 16


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, or 1 if that is unknown."""
    cpu_count = os.process_cpu_count()
    return 1 if cpu_count is None else cpu_count


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed on a thread pool.

    At most two items per thread are in flight, so memory use is bounded.
    """
    thread_count = min(get_cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=2 * thread_count)


def prefetch_items[T](items: Iterator[T], buffer_size: int) -> Generator[T]:
    """Yield `items` in order, while a background thread reads up to `buffer_size` items ahead.

    No item may be None, which marks the end of the iterator.
    """
    with ThreadPoolExecutor(1) as pool:
        futures = deque(pool.submit(next, items, None) for _ in range(buffer_size))
        while (item := futures.popleft().result()) is not None:
            futures.append(pool.submit(next, items, None))
            yield item
