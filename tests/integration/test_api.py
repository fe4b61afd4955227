import json
import runpy
import shutil
import sys

import numpy as np
import pytest

import crnet_jax
from crnet_jax import InputError
from experiments.api import Callback, evaluate, load_recipe, train
from experiments.api.overrides import resolve_overrides
from tests.helpers.extensions import read_code_block, write_code_blocks
from tests.helpers.runs import list_checkpoint_steps, read_logged_scalars
from tests.helpers.support import ROOT, run_crnet, run_python, write_dataset, write_json_file

TINY_OVERRIDES = {
    "network.width": 4,
    "network.stem_width": 4,
    "network.stage_modules": [1],
    "network.blocks": 1,
    "every.log": 2,
}


@pytest.fixture
def recipe():
    return load_recipe(
        "coco_hrnet_w32", TINY_OVERRIDES, init="none", input_size=32, batch_size=4, steps=6
    )


@pytest.fixture
def data(tmp_path):
    return write_dataset(tmp_path / "data", image_count=10)


class RecordingCallback(Callback):
    def __init__(self):
        self.events, self.losses = [], {}

    def on_train_start(self, step, settings):
        self.events.append(("start", step, settings["network"]["width"]))

    def on_metrics(self, step, metrics):
        if "train/loss" in metrics:
            self.losses[step] = metrics["train/loss"]
        else:
            self.events.append(("validation", step, "validation/AP" in metrics))

    def on_images(self, step, images):
        self.events.append(("images", step, images["validation/poses_0"].shape))

    def on_train_end(self, step):
        self.events.append(("end", step))


def test_train_notifies_callbacks_and_returns_model(tmp_path, recipe, data):
    workdir, callback = tmp_path / "run", RecordingCallback()
    estimator = train(recipe, data, workdir, callbacks=[callback])

    assert callback.events == [
        ("start", 0, 4),
        ("validation", 6, True),
        ("images", 6, (384, 512, 3)),
        ("end", 6),
    ]
    assert list(callback.losses) == [2, 4, 6]
    assert callback.losses == pytest.approx(read_logged_scalars(workdir)["train/loss"])
    assert estimator.model_directory == workdir / "best"
    assert evaluate(estimator, data, split="held-out")["training_overlap"] == 0
    assert evaluate(estimator, data)["training_overlap"] == 9


def test_callback_error_saves_checkpoint_and_propagates(tmp_path, recipe, data):
    class FailingCallback(RecordingCallback):
        def on_metrics(self, step, metrics):
            raise ZeroDivisionError("from the callback")

    workdir, callback = tmp_path / "run", FailingCallback()
    with pytest.raises(ZeroDivisionError, match="from the callback"):
        train(recipe, data, workdir, callbacks=[callback])
    (step,) = list_checkpoint_steps(workdir)
    assert 2 <= step < 6
    assert callback.events[-1] == ("end", step)

    callback = RecordingCallback()
    train(recipe, data, workdir, callbacks=[callback])
    assert callback.events[0] == ("start", step, 4)


def test_evaluate_matches_command(model):
    scores = evaluate(model, model / "figures", split="test")
    command = run_crnet("eval", model, "--data", model / "figures", "--split", "test").json
    assert json.loads(json.dumps(scores)) == command
    assert next(iter(scores)) == "AP"
    assert scores["AP"] > 0.8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"network.depth": 3}, "network.depth is not a setting of HRNetConfig"),
        ({"optimizer": {"learnin_rate": 1}}, "optimizer.learnin_rate is not a setting"),
        ({"optimizer.learning_rate": float("inf")}, "learning_rate must be finite, got inf"),
        ({"stepz": 3}, "stepz is not a setting"),
        ({"steps": "many"}, "steps cannot be 'many'"),
        ({"network.width": 0}, "network.width must be at least 1, got 0"),
        ({"loss.alpha": 2}, r"loss.alpha must be in \[0, 1\], got 2"),
        ({"method": 3}, "method cannot be 3"),
    ],
)
def test_invalid_override_names_parameter(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe("coco_w32", overrides)


def test_overrides_take_precedence_over_derived_defaults():
    recipe = load_recipe("coco_w32", {"decoder.max_people": 30, "network.width": 18})
    capped = recipe.with_instance_caps(50)
    assert (capped.decoder.max_people, capped.targets.max_people) == (30, 50)

    reshaped = recipe.with_defaults({"backbone": load_recipe("demo").backbone, "input_size": 128})
    assert (reshaped.backbone.width, reshaped.backbone.blocks, reshaped.input_size) == (18, 1, 128)


def test_info_shows_edit_in_copy_of_recipe(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    copy = tmp_path / "demo.py"
    copy.write_text((ROOT / "experiments" / "demo.py").read_text().replace("width=24", "width=8"))
    edited = run_crnet("info", copy).json
    assert edited == run_crnet("info", "demo", "--network.width", 8).json
    assert edited["params"] < run_crnet("info", "demo").json["params"]

    copy.write_text("recipe = 1")
    run_crnet("info", copy).assert_fails_with(copy, "must define RECIPE")


def test_running_copy_of_recipe_trains_that_copy(tmp_path, data):
    copy = tmp_path / "coco_w48.py"
    text = (ROOT / "experiments" / "coco_w48.py").read_text()
    tiny = "width=5, stem_width=4, stage_modules=(1,), blocks=1, cfem=False"
    copy.write_text(text.replace("width=48", tiny).replace("=640", "=32"))
    flags = "--data", data, "--init", "none", "--dry-run", "--json"
    report = run_python(copy, *flags, cwd=tmp_path).json
    assert report == run_crnet("train", copy, *flags[:-1]).json
    assert report["memory"]["gradients"] < 1e6  # W48's are 260 MB


def test_documented_recipe_loads(tmp_path):
    recipe = load_recipe(write_code_blocks(tmp_path / "mine.py", "extending.md", "train_main"))
    assert (recipe.backbone.width, recipe.input_size) == (18, 384)


def test_documented_wandb_callback_logs_offline(tmp_path, monkeypatch, recipe, data):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    path = tmp_path / "callback.py"
    path.write_text(read_code_block("python.md", "WandbCallback"))
    namespace = runpy.run_path(str(path))
    try:
        train(recipe, data, tmp_path / "run", callbacks=[namespace["WandbCallback"]()])
    finally:
        namespace["wandb"].teardown()

    (run,) = tmp_path.glob("wandb/offline-run-*")
    (log,) = run.glob("*.wandb")
    for key in (b"train/loss", b"validation/AP", b"validation/poses_0", b"stem_width"):
        assert key in log.read_bytes()
    assert list(run.glob("files/media/images/**/*.png"))


def test_dictionary_override_sets_only_the_named_fields():
    recipe = load_recipe("finetune", optimizer={"learning_rate": 1e-3})
    assert recipe == load_recipe("finetune", {"optimizer.learning_rate": 1e-3})
    assert recipe.optimizer.drops == (0.7, 0.88)


def test_epochs_replace_steps_of_an_earlier_override():
    recipe = load_recipe(load_recipe("finetune", steps=1000), epochs=5)
    assert resolve_overrides(recipe).steps is None


def test_evaluate_never_writes_into_the_model_cache(tmp_path, monkeypatch, model, image_paths):
    monkeypatch.setenv("CRNET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    estimator = crnet_jax.load(shutil.copytree(model / "best", tmp_path / "cache/models/download"))
    unlabelled = {"images": [{"id": 1, "file_name": image_paths[0].name}]}
    data = write_json_file(tmp_path / "images.json", unlabelled)
    result = evaluate(estimator, data, images=image_paths[0].parent, sigmas=np.array([0.1] * 17))
    assert result["results_file"] == "results_images.json"
    assert json.loads((tmp_path / "results_images.json").read_text())
