"""`crnet train --init`. The slower cases are in test_warm_start_training.py."""

import numpy as np
import pytest

import crnet_jax
from crnet_jax.io.model_io import read_config, read_model
from crnet_jax.models.variables import flatten_variables
from crnet_jax.weights.sources import load_source_model
from crnet_jax.weights.warm_start import transfer_weights
from tests.helpers.support import compute_relative_error, create_tiny_config
from tests.helpers.warm_starts import run_training, save_higherhrnet_checkpoint, write_coco_dataset

IMAGES = np.random.default_rng(0).normal(size=(1, 64, 64, 3)).astype(np.float32)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def checkpoint(tmp_path):
    return save_higherhrnet_checkpoint(tmp_path)


def test_first_update_is_small_and_every_variable_is_trained(data, checkpoint, tmp_path):
    config, workdir = create_tiny_config(), tmp_path / "run"
    source = load_source_model(str(checkpoint), config)
    initial_variables = transfer_weights(source, config, seed=0).variables
    before = crnet_jax.Estimator(config, initial_variables, precision="float32").forward(IMAGES)

    result = run_training(data, workdir, checkpoint, "--stop-at", 1)
    assert f"loaded from {checkpoint}: backbone, stride-4 head" in result.stderr
    new_parts = "pyramid stem, CFEM's global paths and gates, refined network"
    assert f"newly initialized: {new_parts}" in result.stderr
    after = crnet_jax.load(workdir, precision="float32").forward(IMAGES)
    assert 0 < compute_relative_error(after.heatmaps[0], before.heatmaps[0]) < 1e-3
    assert 0 < compute_relative_error(after.tags, before.tags) < 1e-3

    assert run_training(data, workdir, checkpoint).json["step"] == 6
    final_variables = flatten_variables(read_model(workdir / "last").variables)
    unchanged_paths = [
        path
        for path, value in flatten_variables(initial_variables).items()
        if (final_variables[path] == value).all()
    ]
    assert unchanged_paths == []


def test_warm_start_keeps_sigma_and_resets_offset(data, checkpoint, tmp_path):
    assert run_training(data, tmp_path / "run", checkpoint, "--stop-at", 1).json
    heatmaps = read_config(tmp_path / "run" / "last").heatmaps
    assert (heatmaps.sigma, heatmaps.offset) == (2, (0, 0))


@pytest.mark.parametrize("relative_path", ["", "best", "best/model.safetensors"])
def test_source_may_be_workdir_model_directory_or_weights_file(model, relative_path):
    source = load_source_model(str(model / relative_path), create_tiny_config())
    np.testing.assert_equal(source, read_model(model / "best"))


def test_invalid_init_fails_before_creating_workdir(data, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    workdir = tmp_path / "run"
    run_training(data, workdir, "typo.pth").assert_fails_with("typo.pth: no such")
    run_training(data, workdir, f"{tmp_path.name}/typo").assert_fails_with("typo: no such")
    run_training(data, workdir, "imagenet").assert_fails_with("no ImageNet weights", "--init none")
    run_training(data, workdir, checkpoint, "--network.width", 8).assert_fails_with("has the shape")
    assert not workdir.exists()
