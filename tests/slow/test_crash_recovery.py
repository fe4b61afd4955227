"""A single-process run under SIGKILL, a full disk, loader failures and corrupt checkpoints."""

import random
import shutil
import signal
import time

import numpy as np
import psutil
import pytest

from tests.helpers.runs import (
    get_small_run_command,
    list_checkpoint_steps,
    read_logged_scalars,
    read_weight_bytes,
)
from tests.helpers.support import run_crnet, write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=30)


@pytest.fixture(scope="module")
def expected_weights(data, tmp_path_factory):
    """The weights file of an uninterrupted run."""
    workdir = tmp_path_factory.mktemp("uninterrupted")
    assert run_crnet(*get_small_run_command(data, workdir)).json["step"] == 300
    return read_weight_bytes(workdir)


def test_run_killed_20_times_is_bit_identical(data, expected_weights, tmp_path, start_process):
    rng = random.Random(0)
    command = get_small_run_command(data, tmp_path)
    max_delay_seconds = {"startup": 1.5, "steps": 0.2, "save": 0.02}
    first_steps = set()
    partial_save_count = 0

    def has_partial_checkpoint():
        return any(tmp_path.glob("checkpoints/*tmp*"))

    for phase in ["steps", "save", "steps", "startup"] * 5:
        process = start_process([*command, "--every.checkpoint", 2])
        if phase != "startup":
            process.wait_for_steps(rng.randint(1, 9))
            first_steps.add(process.steps[0]["step"])
        if phase == "save":
            process.wait_until(has_partial_checkpoint)
        time.sleep(rng.uniform(0, max_delay_seconds[phase]))
        process.send_signal(signal.SIGKILL)
        result = process.wait_for_result()
        assert result.status == -signal.SIGKILL and "cannot be read" not in result.stderr
        if phase != "startup" and has_partial_checkpoint():
            partial_save_count += 1
    assert partial_save_count >= 3 and len(first_steps) >= 6
    assert "resuming from step" in run_crnet(*command).stderr
    assert read_weight_bytes(tmp_path) == expected_weights
    assert not has_partial_checkpoint() and not any(tmp_path.rglob("*.partial"))


def test_full_disk_is_reported_and_the_last_checkpoint_resumes(
    data, expected_weights, tmp_path, start_process
):
    command = get_small_run_command(data, tmp_path)
    process = start_process([*command, "--every.checkpoint", 2])
    process.wait_for_steps(5)
    # Writes past this size fail, as on a full disk. Only the checkpoints and models are larger.
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (8000, 8000))
    result = process.wait_for_result(60)
    result.assert_fails_with(f"{tmp_path} cannot be written", "File too large")
    assert "Traceback" not in result.stderr
    step = list_checkpoint_steps(tmp_path)[-1]
    assert f"resuming from step {step}" in run_crnet(*command).stderr
    assert read_weight_bytes(tmp_path) == expected_weights


@pytest.mark.parametrize(
    ("signal_number", "fragment", "min_data_wait"),
    [
        (signal.SIGKILL, "worker died with exit code -9", 0),
        (signal.SIGSTOP, "no batch for 15 s", 0.5),
    ],
)
def test_killed_or_suspended_loader_worker_loses_no_step(
    data, tmp_path, start_process, signal_number, fragment, min_data_wait
):
    constants = {
        "crnet_jax.training.prefetch:LOADER_TIMEOUT_SECONDS": 15,
        "crnet_jax.training.prefetch:_JOIN_TIMEOUT_SECONDS": 1,
        "experiments.cli.main:_EXIT_TIMEOUT_SECONDS": 1,
    }
    command = get_small_run_command(data, tmp_path, "--workers", 1)
    process = start_process(command, constants=constants)
    process.wait_for_steps(3)
    children = psutil.Process(process.pid).children()
    (worker,) = (child for child in children if "spawn_main" in str(child.cmdline()))
    worker.send_signal(signal_number)
    try:
        result = process.wait_for_result(90)
    finally:
        if worker.is_running():
            worker.kill()
    result.assert_fails_with(fragment, "--workers")
    assert "Traceback" not in result.stderr
    assert list_checkpoint_steps(tmp_path)[-1] == process.steps[-1]["step"]
    assert max(read_logged_scalars(tmp_path)["train/data_wait"].values()) > min_data_wait


def delete_arrays(checkpoint_directory):
    shutil.rmtree(checkpoint_directory / "default" / "d")


def replace_arrays(checkpoint_directory):
    """Substitute the arrays of step 2: they are readable, so only the checksum detects this."""
    shutil.rmtree(checkpoint_directory / "default")
    shutil.copytree(checkpoint_directory.parent / "2" / "default", checkpoint_directory / "default")


def truncate_metadata(checkpoint_directory):
    (checkpoint_directory / "default" / "_METADATA").write_text('{"tree_m')


@pytest.mark.parametrize("corrupt_checkpoint", [delete_arrays, replace_arrays, truncate_metadata])
def test_corrupt_checkpoint_is_quarantined(
    data, expected_weights, tmp_path, start_process, corrupt_checkpoint
):
    command = get_small_run_command(data, tmp_path)
    assert run_crnet(*command, "--every.checkpoint", 2, "--stop-at", 4).json
    corrupt_checkpoint(tmp_path / "checkpoints" / "4")
    # In a subprocess: a failed restore leaves pending reads, which raise when garbage-collected.
    result = start_process(command).wait_for_result()
    assert f"{tmp_path / 'checkpoints' / '4'} cannot be read" in result.stderr
    assert "resuming from step 2" in result.stderr and "Traceback" not in result.stderr
    assert (tmp_path / "damaged-4-1").is_dir() and read_weight_bytes(tmp_path) == expected_weights


def test_run_without_a_valid_checkpoint_is_left_unchanged(data, tmp_path, start_process):
    command = get_small_run_command(data, tmp_path)
    assert run_crnet(*command, "--stop-at", 2).json
    delete_arrays(tmp_path / "checkpoints" / "2")
    original_weights = read_weight_bytes(tmp_path)
    start_process(command).wait_for_result().assert_fails_with("no checkpoint is readable")
    assert list_checkpoint_steps(tmp_path) == [2]
    assert read_weight_bytes(tmp_path) == original_weights


def test_host_memory_is_constant_over_5000_steps(data, tmp_path, start_process):
    flags = "--steps", 5000, "--every.checkpoint", 250, "--every.validate", 500, "--every.log", 5
    process = start_process(get_small_run_command(data, tmp_path, *flags, "--batch-size", 2))
    assert process.wait_for_result().json["step"] == 5000
    rss_megabytes = np.array([entry["rss"] for entry in process.steps]) / 1e6
    # Retaining each step's batch would add 90 MB between the two intervals.
    assert np.median(rss_megabytes[-500:]) - np.median(rss_megabytes[1000:1500]) < 20
