"""The grain pipeline. A step's batch depends only on the seed and the step.

A checkpoint therefore needs no iterator state, and a run resumes with any number of hosts and
workers.
"""

import multiprocessing
import os
import pickle
import re
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import grain

from crnet_jax import plugins, runtime
from crnet_jax.errors import InputError
from crnet_jax.log import logger
from crnet_jax.structures.annotations import AnnotatedImage
from crnet_jax.threads import get_cpu_count
from crnet_jax.training.sample import Sample
from input_pipeline.formats.records import Record, open_records, write_records
from input_pipeline.transforms.base import SampleTransform

_MAX_WORKER_COUNT = 16
_PREFETCH_BATCH_COUNT = 2
_REMOTE_READ_THREAD_COUNT = 16
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def load_batches(
    transform: SampleTransform,
    batch_size: int,
    seed: int,
    first_step: int = 0,
    worker_count: int = 0,
    on_unreadable: Callable[[str], None] = logger.warning,
    shard_index: int = 0,
    shard_count: int = 1,
) -> Generator[Sample]:
    """Yield one host's shard of each batch, indefinitely.

    Args:
        transform: creates the samples.
        batch_size: the number of samples per step, over all hosts.
        seed: determines the shuffling and the augmentation.
        first_step: the number of batches to skip, without reading them.
        worker_count: the number of loader processes. With 0, threads create the samples.
        on_unreadable: called with the error message of each image that was replaced by another.
        shard_index: the contiguous block of each batch's rows to read.
        shard_count: the number of such blocks, one for each host.

    Yields:
        Samples whose arrays have a leading axis of `batch_size // shard_count`.

    Raises:
        InputError: if a worker process dies, or many consecutive images cannot be read.
    """
    is_remote = any(
        isinstance(image.file, Record) and image.file.is_remote for image in transform.images
    )
    with ExitStack() as stack:
        initialize_worker = None
        if worker_count:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="crnet-labels-"))
            labels_path = Path(directory) / "labels"
            initialize_worker = partial(_initialize_worker, directory, plugins.get_imported_files())
            transform = replace(transform, images=_FileBackedImages(transform.images, labels_path))
        shards = _create_shards(transform.create_stream(seed), batch_size // shard_count, is_remote)
        local_shards = shards[first_step * shard_count + shard_index :: shard_count]

        thread_count = 1 if worker_count else min(get_cpu_count(), _MAX_WORKER_COUNT)
        buffer_size = max(thread_count, _PREFETCH_BATCH_COUNT)
        read_options = grain.ReadOptions(thread_count, prefetch_buffer_size=buffer_size)
        worker_options = grain.MultiprocessingOptions(worker_count, per_worker_buffer_size=1)
        stream = local_shards.to_iter_dataset(read_options)
        stream = stream.mp_prefetch(worker_options, initialize_worker)
        try:
            for batch, failures in stack.enter_context(closing(iter(stream))):
                for message in "\n".join(filter(None, failures)).splitlines():
                    on_unreadable(message)
                yield batch
        except RuntimeError as error:
            if match := re.search(r"terminated unexpectedly with (exit code -?\d+)", str(error)):
                raise InputError(
                    f"a loader worker died with {match[1]}; if memory or /dev/shm ran out, "
                    "try fewer --workers"
                ) from error
            raise


def get_default_worker_count(batch_size: int, input_size: int) -> int:
    """Return the number of loader processes that the host's cores and shared memory allow.

    It is 0 without an accelerator, because the network then uses all cores.

    Args:
        batch_size: the number of samples that this host loads per step.
        input_size: the side of a sample.
    """
    if not runtime.has_accelerator():
        return 0
    worker_count = min(get_cpu_count() - 1, _MAX_WORKER_COUNT)
    # Containers often have only 64 MiB of shared memory, and workers crash when it is full.
    if _SHARED_MEMORY_DIRECTORY.is_dir():
        batch_bytes = batch_size * 4 * input_size**2
        required_bytes = worker_count * 2 * _PREFETCH_BATCH_COUNT * batch_bytes
        free_bytes = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free
        if free_bytes < required_bytes:
            logger.warning(
                f"/dev/shm is too small for {worker_count} loader workers "
                f"({free_bytes / 1e6:,.0f} MB free, {required_bytes / 1e6:,.0f} MB required), "
                "so threads load the data"
            )
            return 0
    return worker_count


def _create_shards(samples: grain.MapDataset, shard_size: int, is_remote: bool) -> grain.MapDataset:
    """Return `samples.batch(shard_size)`, with concurrent reads if they wait on the network."""
    # The stream is endless. Without `drop_remainder`, its length overflows for a size of 1.
    shards = samples.batch(shard_size, drop_remainder=True)
    if not is_remote:
        return shards
    return grain.MapDataset.range(len(shards)).map(partial(_read_remote_shard, samples, shard_size))


def _read_remote_shard(samples: grain.MapDataset, shard_size: int, shard_index: int) -> Any:
    sample_indices = range(shard_index * shard_size, (shard_index + 1) * shard_size)
    with ThreadPoolExecutor(_REMOTE_READ_THREAD_COUNT) as executor:
        results = list(executor.map(samples.__getitem__, sample_indices))
    return grain.MapDataset.source(results).batch(shard_size)[0]


class _FileBackedImages(Sequence[AnnotatedImage]):
    """Annotations in a temporary file, so that a worker's memory does not grow with the dataset."""

    def __init__(self, images: Sequence[AnnotatedImage], path: Path) -> None:
        write_records(path, map(pickle.dumps, images))
        self._records = open_records(str(path))

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return pickle.loads(self._records[index])


def _initialize_worker(
    temporary_directory: str, plugin_files: dict[str, Path], _worker_index: int, _worker_count: int
) -> None:
    for module_name, path in plugin_files.items():  # the transform may refer to their classes
        plugins.import_file(module_name, path)
    cv2.setNumThreads(1)
    # These signals reach the whole process group, while the trainer must still save a checkpoint.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=[temporary_directory], daemon=True).start()


def _exit_with_parent(temporary_directory: str) -> None:
    """Clean up and exit when the trainer exits, since a killed trainer cannot stop its workers."""
    if parent := multiprocessing.parent_process():
        parent.join()
        shutil.rmtree(temporary_directory, ignore_errors=True)
        os._exit(1)
