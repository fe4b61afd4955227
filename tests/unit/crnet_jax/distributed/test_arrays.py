"""Tests `broadcast_arrays` in two processes, each of which runs this file as a script."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import jax.numpy as jnp
import numpy as np

from crnet_jax import distributed

TIMEOUT_SECONDS = 120


def create_arrays(seed):
    rng = np.random.default_rng(seed)

    def create_random_bits(shape, dtype):
        byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
        return np.frombuffer(rng.bytes(byte_count), dtype).reshape(shape)

    return {
        "bfloat16": create_random_bits((3,), jnp.bfloat16),
        "bool": rng.random(13) < 0.5,
        "empty": np.zeros((0, 2), np.float32),
        "float64": create_random_bits((2,), np.float64),
        "int8": create_random_bits((5,), np.int8),
        "jax_array": jnp.full(3, seed, jnp.bfloat16),
        "scalar": np.int64(2**40 + seed),
        "special_floats": np.float32([-0.0, 1e-42, np.nan, -np.inf, seed]),
        "transposed": create_random_bits((3, 5), np.float16).T,
    }


def check_broadcast(coordinator, process_id):
    jax.config.update("jax_num_cpu_devices", 2)
    # On a TPU pod, JAX's process indices need not match the coordinator's.
    jax.process_index = lambda backend=None: 1 - process_id
    with distributed.initialize_distributed(coordinator, 2, process_id):
        received_arrays = distributed.broadcast_arrays(create_arrays(seed=process_id))
        for name, expected in create_arrays(seed=0).items():
            actual = received_arrays[name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            assert actual.tobytes() == expected.tobytes(), name


def test_broadcast_is_bit_exact_for_any_dtype():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": coordinator, "JAX_PLATFORMS": "cpu"}
    with ExitStack() as stack:
        processes = []
        for process_id in range(2):
            command = [sys.executable, __file__, coordinator, str(process_id)]
            process = stack.enter_context(subprocess.Popen(command, env=environment))
            stack.callback(process.kill)
            processes.append(process)
        assert [process.wait(TIMEOUT_SECONDS) for process in processes] == [0, 0]


if __name__ == "__main__":
    check_broadcast(sys.argv[1], int(sys.argv[2]))
