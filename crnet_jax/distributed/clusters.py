"""Detects a multi-process launch from environment variables, as `jax._src.clusters` does.

JAX's own detection is unconditional: it would join a batch script's single process to tasks that
do not exist, and query the metadata server on any Google machine.
"""

import math
import re
from collections.abc import Mapping
from typing import Any


def detect_cluster(environment: Mapping[str, str], platforms: str) -> dict[str, Any] | None:
    """Return keyword arguments of `jax.distributed.initialize`, or None for a single process.

    Args:
        environment: The environment variables of the process. No network request is made.
        platforms: The `jax_platforms` setting, which starts with `tpu` where JAX found TPU chips.
    """
    if int(environment.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        local_task_count = int(environment.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
        local_rank = int(environment.get("OMPI_COMM_WORLD_LOCAL_RANK", 0))
        device_ids = _select_gpus(environment, local_task_count, local_rank)
        return {"cluster_detection_method": "ompi", "local_device_ids": device_ids}
    # Only srun sets this. SLURM_NTASKS is also set for a batch script's single process.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        device_ids = _select_slurm_gpus(environment)
        return {"cluster_detection_method": "slurm", "local_device_ids": device_ids}
    if platforms.startswith("tpu") and (method := _detect_tpu_cluster(environment)):
        return {"cluster_detection_method": method}
    return None


def _detect_tpu_cluster(environment: Mapping[str, str]) -> str | None:
    if environment.get("TPU_PROCESS_ADDRESSES_PATH"):
        return "gketpu"
    addresses = environment.get("TPU_PROCESS_ADDRESSES") or environment.get("TPU_WORKER_HOSTNAMES")
    if addresses:
        is_multislice = int(environment.get("MEGASCALE_NUM_SLICES") or 1) > 1
        return "gketpu" if "," in addresses or is_multislice else None
    return None if "TPU_SKIP_MDS_QUERY" in environment else "gcetpu"


def _select_slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return all visible GPUs if Slurm bound them to this task, or else the task's subset."""
    visible_count = _count_visible_gpus(environment)
    # SLURM_TRES_PER_TASK is like `cpu=8,gres/gpu:a100=2`, and SLURM_GPUS_PER_TASK like `a100:2`.
    request = re.search(r"gpu[^,]*[:=](\d+)(,|$)", environment.get("SLURM_TRES_PER_TASK", ""))
    gpus_per_task = request[1] if request else environment.get("SLURM_GPUS_PER_TASK", "")
    matches_request = gpus_per_task.rpartition(":")[2] == str(visible_count)
    if matches_request or visible_count < int(environment.get("SLURM_GPUS_ON_NODE", 0)):
        return _select_gpus(environment, local_task_count=1, local_rank=0)

    # SLURM_STEP_TASKS_PER_NODE is like `2(x3),1`. Its maximum gives all tasks equal GPU counts.
    task_counts = re.findall(r"(?:^|,)(\d+)", environment.get("SLURM_STEP_TASKS_PER_NODE", ""))
    mean_task_count = math.ceil(
        int(environment["SLURM_STEP_NUM_TASKS"]) / int(environment.get("SLURM_STEP_NUM_NODES", 1))
    )
    local_task_count = max(map(int, task_counts), default=mean_task_count)
    return _select_gpus(environment, local_task_count, int(environment.get("SLURM_LOCALID", 0)))


def _select_gpus(
    environment: Mapping[str, str], local_task_count: int, local_rank: int
) -> list[int] | None:
    """Divide the visible GPUs among a node's tasks. None is JAX's default, GPU `local_rank`."""
    visible_count = _count_visible_gpus(environment)
    if not visible_count or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    # With fewer GPUs than tasks, the launcher has already given each task a different subset.
    if local_task_count == 1 or visible_count < local_task_count:
        return list(range(visible_count))
    gpus_per_task = visible_count // local_task_count
    if gpus_per_task == 1:
        return None
    return list(range(local_rank * gpus_per_task, (local_rank + 1) * gpus_per_task))


def _count_visible_gpus(environment: Mapping[str, str]) -> int:
    devices = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    return len(devices.split(",")) if devices else 0
