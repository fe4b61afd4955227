"""Fitting a run to its hardware: --dry-run, indivisible batches, memory errors and --profile."""

import time

import jax
import jax.numpy as jnp
import pytest

from crnet_jax.training.checkpoints import CheckpointStore
from input_pipeline.transforms.base import SampleTransform
from tests.helpers.runs import get_small_run_command, read_logged_scalars
from tests.helpers.support import run_crnet, write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=30)


def test_dry_run_estimates_a_pod_and_writes_nothing(data, tmp_path):
    flags = "--batch-size", 1024, "--init", "absent.pth", "--dry-run"
    command = get_small_run_command(data, tmp_path / "run", *flags)
    report = run_crnet(*command, "--devices", 256, "--hosts", 32, "--accumulate", 2).json
    assert (report["hosts"], report["devices"], report["samples_per_device"]) == (32, 256, 2)
    assert report["precision"] == "bfloat16" and not (tmp_path / "run").exists()
    pod_memory = report["memory"]
    single_memory = run_crnet(*command, "--devices", 1).json["memory"]
    assert single_memory["activations"] == pytest.approx(512 * pod_memory["activations"], rel=1e-3)
    assert single_memory["weights and optimiser"] == pod_memory["weights and optimiser"]


def test_indivisible_batch_error_suggests_valid_values(data, tmp_path):
    command = get_small_run_command(data, tmp_path)

    def run_dry_run(*flags):
        return run_crnet(*command, "--dry-run", *flags)

    result = run_dry_run("--devices", 3)
    result.assert_fails_with("device_count=3", "--batch-size 6, or 1, 2 or 4 devices")
    result = run_dry_run("--accumulate", 3)
    result.assert_fails_with("--batch-size 6, or --accumulate 1, 2 or 4")
    result = run_dry_run("--devices", 4, "--hosts", 3)
    result.assert_fails_with("device_count=4 is not divisible by host_count=3")
    assert run_crnet(*command, "--stop-at", 1).json
    result = run_dry_run("--devices", 3)
    result.assert_fails_with("a resumed run keeps its batch size; use 1, 2 or 4 devices")


def test_out_of_memory_error_suggests_flags(data, tmp_path, monkeypatch):
    def compute_oversized_loss(heatmaps, *_):
        buffer = heatmaps[0, 0, 0] + jnp.zeros((2**23, 2**23))  # 1 PB for a batch of 4
        return jax.lax.optimization_barrier(buffer)[0, 0]

    monkeypatch.setattr(
        "crnet_jax.methods.associative_embedding.method.compute_heatmap_loss",
        compute_oversized_loss,
    )
    result = run_crnet(*get_small_run_command(data, tmp_path))
    result.assert_fails_with("out of memory", "--accumulate 2 or --remat")


def test_full_disk_is_not_reported_as_out_of_memory(data, tmp_path, monkeypatch):
    def raise_disk_error(*_):
        raise ValueError("RESOURCE_EXHAUSTED: No space left on device")  # TensorStore's message

    monkeypatch.setattr(CheckpointStore, "save", raise_disk_error)
    result = run_crnet(*get_small_run_command(data, tmp_path, "--stop-at", 1))
    result.assert_fails_with("cannot be written", "No space")
    assert "memory" not in result.stderr


def test_data_wait_is_logged_and_profile_traces_the_train_step(data, tmp_path, monkeypatch):
    command = get_small_run_command(data, tmp_path)
    create_sample = SampleTransform.__call__

    def create_sample_slowly(*arguments):
        time.sleep(0.05)
        return create_sample(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SampleTransform, "__call__", create_sample_slowly)
        assert run_crnet(*command, "--stop-at", 20, "--every.log", 10).json
    assert read_logged_scalars(tmp_path)["train/data_wait"][20] > 0.5

    assert "a trace from step 26" in run_crnet(*command, "--profile", "--stop-at", 40).stderr
    (trace_path,) = (tmp_path / "logs" / "plugins" / "profile").glob("*/*.xplane.pb")
    assert b"jit_compute_gradients" in trace_path.read_bytes()
