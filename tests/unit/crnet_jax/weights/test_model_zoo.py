"""Pretrained models by name, served on the loopback interface in MMPose's layout."""

import hashlib
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import crnet_jax
from crnet_jax.io.model_io import read_config
from crnet_jax.methods.associative_embedding.config import create_higherhrnet_config
from crnet_jax.weights.download import locate_model
from crnet_jax.weights.model_zoo import PRETRAINED_MODELS
from experiments.api import load_recipe
from tests.helpers.checkpoints import (
    HIGHER_HEAD,
    TINY_HRNET,
    MakedirsPayload,
    add_key_prefixes,
    create_higherhrnet_state_dict,
    create_mmpose_wrapper,
    save_pth,
)
from tests.helpers.support import TINY_NETWORK_FLAGS, run_crnet, write_dataset

MODEL_NAME = "higherhrnet-w32-coco"
URL_PATH = "/bottom_up/higher_hrnet32_coco_512x512-8ae85183_20200713.pth"


@pytest.fixture
def serve_checkpoint(server, tmp_path, monkeypatch):
    """Replaces `MODEL_NAME` with a tiny checkpoint. A call serves it again, with other metadata."""
    monkeypatch.setenv("CRNET_MODELS_URL", server.url)
    monkeypatch.setenv("CRNET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def serve_with_metadata(**metadata):
        tensors = add_key_prefixes(create_higherhrnet_state_dict(), "backbone.", "keypoint_head.")
        wrap = create_mmpose_wrapper(**metadata)
        path = save_pth(tmp_path / "served.pth", tensors, wrap, legacy=True)
        server.files[URL_PATH] = path.read_bytes()
        entry = replace(
            PRETRAINED_MODELS[MODEL_NAME],
            config=create_higherhrnet_config(TINY_HRNET, HIGHER_HEAD, input_size=64),
            sha256=hashlib.sha256(path.read_bytes()).hexdigest()[:8],
        )
        monkeypatch.setitem(PRETRAINED_MODELS, MODEL_NAME, entry)

    serve_with_metadata()
    return serve_with_metadata


def list_cached_files(tmp_path):
    files = (path for path in (tmp_path / "cache").rglob("*") if path.is_file())
    return sorted(path.name for path in files if path.suffix != ".lock")


def test_model_is_downloaded_and_converted_once(serve_checkpoint, server, tmp_path, monkeypatch):
    image_path = write_dataset(tmp_path / "images").parent / "0.png"
    result = run_crnet("predict", MODEL_NAME, image_path, "--out", MODEL_NAME)
    assert result.json["poses"] > 0
    assert "100%" in result.stderr
    assert list_cached_files(tmp_path) == ["config.json", "model.safetensors"]

    monkeypatch.setitem(sys.modules, "torch", None)
    assert len(crnet_jax.load(MODEL_NAME)(image_path)) == result.json["poses"]
    assert server.downloads == [URL_PATH]


def test_eval_without_labels_writes_results_to_working_directory(serve_checkpoint, tmp_path):
    def remove_labels(content):
        del content["annotations"], content["categories"]

    data = write_dataset(tmp_path / "data", modify_content=remove_labels)
    assert run_crnet("eval", MODEL_NAME, "--data", data).json["model"] == MODEL_NAME
    assert (tmp_path / "results_labels.json").is_file()


def test_concurrent_callers_share_one_download_without_torch(serve_checkpoint, server, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(locate_model, [Path(MODEL_NAME)] * 3))) == 1
    assert server.downloads == [URL_PATH]


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("truncated", "download failed"),
        ("missing", "404"),
        ("modified", "SHA-256 should start"),
        ("code", "os.makedirs, which was not run"),
    ],
)
def test_failed_download_leaves_no_files_and_can_be_retried(
    serve_checkpoint, server, tmp_path, failure, message
):
    match failure:
        case "truncated":
            server.truncate_responses = True
        case "missing":
            server.files.clear()
        case "modified":
            server.files[URL_PATH] = server.files[URL_PATH][:-1] + b"\1"
        case "code":
            serve_checkpoint(note=MakedirsPayload(tmp_path / "executed"))
    with pytest.raises(crnet_jax.InputError, match=message):
        crnet_jax.load(MODEL_NAME)
    assert list_cached_files(tmp_path) == []
    assert not (tmp_path / "executed").exists()

    server.truncate_responses = False
    serve_checkpoint()
    assert crnet_jax.load(MODEL_NAME).config == PRETRAINED_MODELS[MODEL_NAME].config


def test_download_error_gives_command_that_installs_local_copy(serve_checkpoint, server, tmp_path):
    file_bytes = server.files.pop(URL_PATH)
    with pytest.raises(crnet_jax.InputError, match="set CRNET_MODELS_URL") as error:
        crnet_jax.load(MODEL_NAME)
    (tmp_path / Path(URL_PATH).name).write_bytes(file_bytes)
    _, *arguments = shlex.split(str(error.value).splitlines()[-1])
    assert run_crnet(*arguments, *TINY_NETWORK_FLAGS).json
    assert crnet_jax.load(MODEL_NAME).config == PRETRAINED_MODELS[MODEL_NAME].config


@pytest.mark.parametrize("name", PRETRAINED_MODELS)
def test_import_recipe_has_config_of_pretrained_model(name):
    pretrained = PRETRAINED_MODELS[name]
    recipe = load_recipe(pretrained.recipe, input_size=pretrained.config.preprocessing.input_size)
    assert recipe.create_reference_config() == pretrained.config


def test_unknown_name_and_info_download_nothing(serve_checkpoint, server):
    with pytest.raises(crnet_jax.InputError, match=MODEL_NAME):
        crnet_jax.load("higherhrnet-w32")
    assert run_crnet("info", MODEL_NAME).json["keypoints"] == 17
    assert server.downloads == []


def test_local_model_takes_precedence_over_name(serve_checkpoint, server, model, tmp_path):
    (tmp_path / MODEL_NAME).symlink_to(model)
    assert crnet_jax.load(MODEL_NAME).config == read_config(model / "best")
    assert server.downloads == []


@pytest.mark.parametrize(
    ("name", "published_parameter_count"),
    [(MODEL_NAME, 28.6e6), ("higherhrnet-w48-coco", 63.8e6), ("hrnet-w32-coco", 28.5e6)],
)
def test_parameter_count_matches_publication(name, published_parameter_count):
    assert np.isclose(run_crnet("info", name).json["params"], published_parameter_count, rtol=0.002)
    assert f"-{PRETRAINED_MODELS[name].sha256}_" in PRETRAINED_MODELS[name].file
