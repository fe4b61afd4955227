"""An interrupted CRNet run resumes to the weights of an uninterrupted one."""

import os
import shutil
import signal

import filelock
import pytest

from crnet_jax.training.monitor import MetricMonitor
from tests.helpers.runs import get_six_step_flags, read_weight_bytes
from tests.helpers.support import TINY_BACKBONE_FLAGS, run_crnet, run_python, write_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=10)


def run_train(data, workdir, *flags):
    return run_crnet("train", "coco_w32", *get_six_step_flags(data, workdir, *flags))


def run_recipe_module(data, workdir, *flags):
    return run_python("-m", "experiments.coco_w32", *get_six_step_flags(data, workdir, *flags))


@pytest.fixture(scope="module")
def finished_workdir(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("uninterrupted")
    assert run_train(data, workdir).json["step"] == 6
    return workdir


def call_after_first_step(monkeypatch, callback):
    def record_step(_monitor, step, *_):
        if step == 1:
            callback()

    monkeypatch.setattr(MetricMonitor, "record_step", record_step)


def test_run_resumed_in_a_new_process_is_bit_identical(finished_workdir, data, tmp_path):
    assert run_train(data, tmp_path, "--stop-at", 3).json["step"] == 3
    assert read_weight_bytes(tmp_path) != read_weight_bytes(finished_workdir)
    result = run_recipe_module(data, tmp_path, "--workers", 2)
    assert result.status == 0 and "resuming from step 3" in result.stderr
    assert read_weight_bytes(tmp_path) == read_weight_bytes(finished_workdir)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_the_current_step(
    finished_workdir, data, tmp_path, monkeypatch, signal_number
):
    with monkeypatch.context() as patch:
        call_after_first_step(patch, lambda: os.kill(os.getpid(), signal_number))
        run_train(data, tmp_path).assert_fails_with("saved step 2")
    assert "resuming from step 2" in run_train(data, tmp_path).stderr
    assert read_weight_bytes(tmp_path) == read_weight_bytes(finished_workdir)


def test_images_removed_during_a_run_lose_no_steps(finished_workdir, data, tmp_path, monkeypatch):
    data_directory = shutil.copytree(data.parent, tmp_path / "data")
    workdir = tmp_path / "run"
    with monkeypatch.context() as patch:
        call_after_first_step(patch, lambda: data_directory.rename(tmp_path / "moved"))
        run_train(data_directory / data.name, workdir).assert_fails_with(".png: No such file")
    assert "resuming from step" in run_train(data, workdir).stderr
    assert read_weight_bytes(workdir) == read_weight_bytes(finished_workdir)


def test_second_process_cannot_open_a_locked_workdir(finished_workdir, data):
    original_weights = read_weight_bytes(finished_workdir)
    with filelock.FileLock(finished_workdir / ".lock"):
        result = run_recipe_module(data, finished_workdir)
    result.assert_fails_with("another process")
    assert read_weight_bytes(finished_workdir) == original_weights


def test_resumed_fast_recipe_is_bit_identical(data, tmp_path):
    def train_fast_recipe(name, *flags):
        flags = "--data", data, "--val-data", "none", "--workdir", tmp_path / name, *flags
        flags += "--init", "none", "--input-size", 64, "--batch-size", 4, "--steps", 6
        return run_crnet("train", "coco_w32_fast", *TINY_BACKBONE_FLAGS, *flags).json["step"]

    assert train_fast_recipe("uninterrupted") == 6
    assert train_fast_recipe("resumed", "--stop-at", 3) == 3
    assert train_fast_recipe("resumed") == 6
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")
