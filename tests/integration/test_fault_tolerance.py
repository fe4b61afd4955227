"""Checkpoint retention, failed saves and signals. tests/slow/test_crash_recovery.py has crashes."""

import os
import signal

import pytest

from crnet_jax.training.monitor import MetricMonitor
from tests.helpers.runs import get_small_run_command, list_checkpoint_steps
from tests.helpers.support import run_crnet, write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=30)


def test_checkpoints_are_saved_by_time_and_old_ones_are_deleted(data, tmp_path):
    command = get_small_run_command(data, tmp_path)
    flags = "--every.minutes", 1e-9, "--keep-checkpoints", 3, "--every.snapshot", 2
    assert run_crnet(*command, *flags, "--stop-at", 5).json
    assert list_checkpoint_steps(tmp_path) == [3, 4, 5]
    assert run_crnet(*command, "--stop-at", 9).json
    assert list_checkpoint_steps(tmp_path) == [5, 9]
    assert sorted(path.name for path in (tmp_path / "snapshots").iterdir()) == ["2", "4"]
    assert run_crnet("info", tmp_path / "snapshots" / "2").json["keypoints"] == 5


def test_checkpoint_without_arrays_fails_and_keeps_the_previous_one(data, tmp_path, monkeypatch):
    async def write_nothing(*_):
        pass

    command = get_small_run_command(data, tmp_path, "--keep-checkpoints", 1)
    assert run_crnet(*command, "--stop-at", 1).json
    monkeypatch.setattr("crnet_jax.training.checkpoint_handler._write_array", write_nothing)
    result = run_crnet(*command, "--stop-at", 2)
    assert result.status == 1 and "contained no arrays" in result.stderr
    assert list_checkpoint_steps(tmp_path) == [1]


def test_sigterm_saves_a_checkpoint(data, tmp_path, monkeypatch):
    def send_signal_after_first_step(_monitor, step, *_):
        if step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MetricMonitor, "record_step", send_signal_after_first_step)
    result = run_crnet(*get_small_run_command(data, tmp_path))
    result.assert_fails_with("saved step 2")
    assert result.status == 130 and list_checkpoint_steps(tmp_path) == [2]
