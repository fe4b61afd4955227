import jax
import pytest

from crnet_jax import InputError, distributed
from crnet_jax.distributed.launch import get_initialize_arguments

SRUN_ENVIRONMENT = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}


def detect_arguments(platforms="", **environment):
    return get_initialize_arguments(None, None, None, environment, platforms)


def test_single_process_skips_jax_initialization(monkeypatch):
    monkeypatch.setattr(
        jax.distributed,
        "initialize",
        lambda **_: pytest.fail("jax.distributed.initialize was called"),
    )
    monkeypatch.setenv("SLURM_NTASKS", "8")  # As in a batch script that does not use srun.
    with distributed.initialize_distributed():
        assert distributed.get_process_count() == 1 and distributed.is_primary_process()
    assert get_initialize_arguments(None, 1, None, SRUN_ENVIRONMENT, "") is None


@pytest.mark.parametrize(
    ("environment", "expected_device_ids"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),  # JAX's default is one GPU per task.
        ({"CUDA_VISIBLE_DEVICES": "2"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "4,5,6", "SLURM_STEP_NUM_NODES": "8"}, [0, 1, 2]),
        ({}, None),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        (
            {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_TRES_PER_TASK": "gres/gpu:h100=4"},
            [0, 1, 2, 3],
        ),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7", "SLURM_LOCALID": "3"}, [6, 7]),
    ],
)
def test_slurm_tasks_use_all_visible_gpus(environment, expected_device_ids):
    arguments = detect_arguments(**SRUN_ENVIRONMENT | environment)
    assert arguments == {
        "cluster_detection_method": "slurm",
        "local_device_ids": expected_device_ids,
    }


@pytest.mark.parametrize(
    ("platforms", "environment", "expected_method"),
    [
        ("tpu,cpu", {}, "gcetpu"),
        ("tpu,cpu", {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_SKIP_MDS_QUERY": "1"}, "gketpu"),
        ("tpu,cpu", {"TPU_WORKER_HOSTNAMES": "localhost"}, None),
        ("tpu,cpu", {"TPU_SKIP_MDS_QUERY": "1"}, None),
        ("tpu,cpu", {"TPU_PROCESS_ADDRESSES_PATH": "/a", "TPU_SKIP_MDS_QUERY": "1"}, "gketpu"),
        ("tpu,cpu", {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "2"}, "gketpu"),
        ("", {"OMPI_COMM_WORLD_SIZE": "2"}, "ompi"),
        ("cpu", {"TPU_WORKER_HOSTNAMES": "a,b"}, None),
    ],
)
def test_detection_method_follows_platform_and_environment(platforms, environment, expected_method):
    arguments = detect_arguments(platforms, **environment)
    method = None if arguments is None else arguments["cluster_detection_method"]
    assert method == expected_method


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("a:1", 2, None), "must be set together; missing: --process-id"),
        (("a", 2, 0), "HOST:PORT, got 'a'"),
        (("a:1", 0, 0), "--num-processes must be positive, got 0"),
        (("a:1", 2, 2), r"--process-id must be in \[0, 1\], got 2"),
    ],
)
def test_invalid_flags_are_rejected(flags, message):
    with pytest.raises(InputError, match=message):
        get_initialize_arguments(*flags, {}, "")


def test_devices_spanning_unjoined_processes_are_rejected(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    with (
        pytest.raises(InputError, match="span 4 processes, but this run joined 1"),
        distributed.initialize_distributed(),
    ):
        pass
