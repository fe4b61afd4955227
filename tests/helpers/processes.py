"""Runs `crnet` in subprocesses, which communicate over loopback and can receive signals.

They are forked from a server that has already imported the modules, which saves seconds on each.
"""

import atexit
import hashlib
import json
import multiprocessing
import os
import pkgutil
import signal
import socket
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

from tests.helpers.support import Result

TIMEOUT_SECONDS = 240

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["experiments.api.training", "pycocotools.cocoeval", "tyro", "pytest"]
)


class Process:
    """A running `crnet` command, which records each training step.

    Args:
        arguments: the command line, without `--json`.
        device_count: the number of simulated CPU devices.
        environment: additional environment variables.
        constants: replacements for module constants, by names such as `package.module:NAME`.
    """

    def __init__(self, arguments, device_count=1, environment=None, constants=None):
        self._temporary_directory = tempfile.TemporaryDirectory()
        self._output_directory = Path(self._temporary_directory.name)
        for name in ("stdout", "stderr", "steps"):
            (self._output_directory / name).touch()
        command = [*map(str, arguments), "--json"]
        options = device_count, environment or {}, constants or {}
        self._process = _CONTEXT.Process(
            target=_run_command, args=[self._output_directory, command, *options]
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def stderr(self):
        """The text that the process has written to stderr so far."""
        return (self._output_directory / "stderr").read_text()

    @property
    def steps(self):
        """For each started step: `step`, this host's `samples` as (row, hash), and `rss` bytes."""
        complete_lines = (self._output_directory / "steps").read_text().split("\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def wait_until(self, condition):
        """Poll `condition` until it is true. Fail if the process exits or the timeout expires."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert self._process.is_alive() and time.monotonic() < deadline, self.stderr
            time.sleep(0.01)

    def wait_for_steps(self, step_count):
        """Wait until the process has started `step_count` training steps."""
        self.wait_until(lambda: len(self.steps) >= step_count)

    def wait_for_result(self, timeout_seconds=TIMEOUT_SECONDS):
        """Wait until the process exits, and return its `Result`."""
        self._process.join(timeout_seconds)
        assert not self._process.is_alive(), f"no exit in {timeout_seconds} s:\n{self.stderr}"
        stdout = (self._output_directory / "stdout").read_text()
        return Result(self._process.exitcode, stdout, self.stderr)

    def send_signal(self, signal_number):
        """Send `signal_number` to the process, but not to its children."""
        os.kill(self.pid, signal_number)

    def close(self):
        """Kill the process if it is running, and delete its recorded output."""
        if self._process.is_alive():
            with suppress(ProcessLookupError):
                self.send_signal(signal.SIGKILL)
        self._process.join()
        self._temporary_directory.cleanup()


def find_free_address():
    """Return `127.0.0.1:PORT` for an unused TCP port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def hash_image(image):
    """Return a hash of a sample's pixels, which identifies its source image and augmentation."""
    return hashlib.sha256(image.tobytes()).hexdigest()[:12]


def collect_sample_hashes(processes):
    """Return the global batch of each step as hashes in row order, from the `processes` of a run.

    A row that several processes loaded appears several times.
    """
    samples_by_step = defaultdict(list)
    for process in processes:
        for entry in process.steps:
            samples_by_step[entry["step"]] += entry["samples"]
    return {
        step: [image_hash for _, image_hash in sorted(samples)]
        for step, samples in samples_by_step.items()
    }


def _run_command(output_directory, arguments, device_count, environment, constants):
    import jax

    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(output_directory / name, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(environment)
    if "--coordinator" in arguments:
        os.sched_setaffinity(0, range(os.cpu_count()))  # processes busy-wait in collectives
        # This shortens compilation, since only the primary process has a compilation cache. It also
        # makes replicated computations round differently on each device, as accelerators may.
        jax.config.update("jax_disable_most_optimizations", True)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    import fsspec

    fsspec.config.set_conf_env(fsspec.config.conf)  # it was imported before `environment` was set
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    from experiments.cli.main import main

    if "TEST_PROCESS_INDEX" in environment:  # as on a TPU pod, where the topology sets the index
        jax.process_index = lambda backend=None: int(environment["TEST_PROCESS_INDEX"])
    for name, value in constants.items():
        module_name, _, attribute = name.partition(":")
        assert hasattr(pkgutil.resolve_name(module_name), attribute), f"{name} does not exist"
        setattr(sys.modules[module_name], attribute, value)
    _record_steps((output_directory / "steps").open("a", buffering=1))
    # The fork server clears the exit handlers of preloaded modules. Without JAX's shutdown barrier,
    # a peer aborts if the coordinator exits first.
    atexit.register(jax.distributed.shutdown)
    try:
        main(arguments)
    finally:
        atexit._run_exitfuncs()  # before multiprocessing joins any remaining loader workers


def _record_steps(file):
    """Patch `TrainStep` to append one JSON line to `file` before each step."""
    import numpy as np

    from crnet_jax.training.step import TrainStep

    run_step = TrainStep.__call__
    process = psutil.Process()

    def record_and_run_step(self, state, batch):
        samples = []
        for shard in batch.image.addressable_shards:
            first_row = shard.index[0].start or 0
            samples += enumerate(map(hash_image, np.asarray(shard.data)), first_row)
        entry = {"step": int(state.step) + 1, "samples": samples, "rss": process.memory_info().rss}
        file.write(json.dumps(entry) + "\n")
        return run_step(self, state, batch)

    TrainStep.__call__ = record_and_run_step
