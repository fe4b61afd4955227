"""Training runs with `--init` that compile their own programs, or train several times."""

import hashlib
import shutil

import numpy as np
import pytest
import safetensors.numpy

import crnet_jax
from crnet_jax.config import CropPreprocessing
from crnet_jax.io.model_io import read_config, read_model
from crnet_jax.methods.topdown_heatmap.config import (
    TopDownHeatmapHeadConfig,
    create_simple_baseline_config,
)
from crnet_jax.structures.known_skeletons import COCO
from crnet_jax.weights.model_zoo import PRETRAINED_MODELS, PretrainedModel
from input_pipeline.evaluators.coco import CocoEvaluator
from tests.helpers.checkpoints import (
    TINY_HRNET,
    add_key_prefixes,
    create_classifier_state_dict,
    create_mmpose_wrapper,
    create_state_dict,
    get_top_down_hrnet_shapes,
    save_pth,
)
from tests.helpers.support import run_crnet, run_python, write_dataset
from tests.helpers.warm_starts import (
    create_train_flags,
    run_training,
    save_higherhrnet_checkpoint,
    write_coco_dataset,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def checkpoint(tmp_path):
    return save_higherhrnet_checkpoint(tmp_path)


def test_warm_start_resumes_without_source_file(data, checkpoint, tmp_path):
    uninterrupted_workdir, workdir = tmp_path / "uninterrupted", tmp_path / "run"
    run_training(data, uninterrupted_workdir, checkpoint)
    run_training(data, workdir, checkpoint, "--stop-at", 3)
    checkpoint.unlink()
    run_training(data, workdir, "none").assert_fails_with("init was")
    assert run_training(data, workdir, checkpoint).json["step"] == 6
    for name in ("model.safetensors", "config.json"):
        expected = (uninterrupted_workdir / "last" / name).read_bytes()
        assert (workdir / "last" / name).read_bytes() == expected


def test_sigma_flag_overrides_source_sigma(data, checkpoint, tmp_path):
    flags = "--stop-at", 1, "--targets.sigma", 1
    assert run_training(data, tmp_path / "run", checkpoint, *flags).json
    heatmaps = read_config(tmp_path / "run" / "last").heatmaps
    assert (heatmaps.sigma, heatmaps.offset) == (1, (0, 0))


def test_refined_decoding_is_selected_once_it_scores_higher(
    data, checkpoint, tmp_path, monkeypatch
):
    # Each validation scores the subpixel methods dark and refined, in that order.
    scores = ({"AP": ap, "AP50": ap} for ap in (0.5, 0.2, 0.5, 0.5, 0.5, 0.6))
    monkeypatch.setattr(CocoEvaluator, "compute_scores", lambda *_: next(scores))
    for step, expected in [(1, "dark"), (2, "dark"), (4, "dark"), (6, "refined")]:
        flags = "--every.validate", 2, "--stop-at", step
        result = run_training(data, tmp_path / "run", checkpoint, *flags)
        assert crnet_jax.load(result.json["model"]).config.decoder.subpixel == expected


@pytest.mark.parametrize("relative_path", ["", "best", "best/model.safetensors"])
def test_saved_model_gets_new_heads_for_other_keypoints(model, tmp_path, relative_path):
    path_flags = "--data", write_dataset(tmp_path), "--workdir", tmp_path / "run"
    flags = "--init", model / relative_path, "--steps", 1, "--input-size", 32
    result = run_crnet("train", "demo", *path_flags, *flags)
    assert result.json["step"] == 1
    assert "newly initialized: stride-4 head, refined network\n" in result.stderr


def test_higherhrnet_loads_every_part_of_its_checkpoint(data, checkpoint, tmp_path):
    result = run_training(data, tmp_path / "run", checkpoint, recipe="coco_higherhrnet_w32")
    assert result.json["step"] == 6
    assert "newly initialized: nothing" in result.stderr
    event_logs = b"".join(path.read_bytes() for path in (tmp_path / "run/logs").iterdir())
    assert b"train/higher" in event_logs


def test_imagenet_weights_load_from_hub_or_local_copy(data, server, tmp_path):
    environment = {"HF_ENDPOINT": server.url, "HF_HOME": tmp_path / "hub", "HF_HUB_OFFLINE": 0}
    flags = create_train_flags(data, tmp_path / "run", "timm/tiny.in1k")
    command = "-m", "experiments.coco_w32", *flags
    result = run_python(*command, **environment)
    result.assert_fails_with("timm/tiny.in1k", "could not be downloaded", "--init none")
    assert not (tmp_path / "run").exists()

    url_path = "/timm/tiny.in1k/resolve/main/model.safetensors"
    server.files[url_path] = safetensors.numpy.save(create_classifier_state_dict())
    result = run_python(*command, **environment)
    assert result.status == 0, result.stderr
    assert "loaded from timm/tiny.in1k: backbone\n" in result.stderr
    config = read_config(tmp_path / "run" / "last")
    assert config.heatmaps.sigma == 1
    assert config.decoder.subpixel == "refined"

    local_copy = shutil.copytree(next((tmp_path / "hub").rglob("snapshots/*")), tmp_path / "copy")
    assert run_training(data, tmp_path / "local", local_copy).json
    np.testing.assert_equal(read_model(tmp_path / "local/last"), read_model(tmp_path / "run/last"))


def test_finetune_topdown_starts_from_pretrained_model(server, tmp_path, monkeypatch):
    state_dict = create_state_dict(get_top_down_hrnet_shapes())
    state_dict = add_key_prefixes(state_dict, "backbone.", "keypoint_head.")
    file_bytes = save_pth(tmp_path / "w.pth", state_dict, create_mmpose_wrapper()).read_bytes()
    server.files["/w.pth"] = file_bytes
    head = TopDownHeatmapHeadConfig()
    source_config = create_simple_baseline_config(TINY_HRNET, head, CropPreprocessing())
    digest = hashlib.sha256(file_bytes).hexdigest()
    entry = PretrainedModel(
        source_config.with_input_size(64), "w.pth", digest[:8], "coco_topdown_hrnet_w32"
    )
    monkeypatch.setitem(PRETRAINED_MODELS, "topdown-hrnet-w32-coco", entry)
    monkeypatch.setenv("CRNET_MODELS_URL", server.url)

    path_flags = "--data", write_dataset(tmp_path, COCO.names), "--workdir", tmp_path / "run"
    flags = "--steps", 2, "--augmentation.half-body", 1
    result = run_crnet("train", "finetune_topdown", *path_flags, *flags)
    assert result.json["step"] == 2
    assert "newly initialized: nothing" in result.stderr
    config = read_config(tmp_path / "run" / "last")
    assert (config.backbone, config.head) == (TINY_HRNET, head)
    assert config.heatmaps.offset == (0, 0)
