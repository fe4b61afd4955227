"""`crnet ablate`: the studies' rows, the sharing of runs, and the table and plot."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from crnet_jax.settings import get_changed_settings
from experiments.ablation.results import RowResult, render_plot
from experiments.ablation.runs import StudyRunner
from experiments.ablation.studies import STUDIES
from experiments.api import load_recipe
from experiments.coco_w32_fast import replace_tags
from input_pipeline.synthetic.crowds import generate_crowd_sample
from tests.helpers.support import TINY_FLAGS, run_crnet, write_dataset


def list_full_scale_recipes(study_name):
    study = STUDIES[study_name]
    return [row.recipe for row in study.create_rows(load_recipe(study.base_recipes["full"]))]


def get_network(recipe):
    return recipe.backbone, recipe.head


def count_markers(svg, group_id):
    return len(svg.findall(f".//{{*}}g[@id='{group_id}']//{{*}}use"))


def predict_ground_truth_only_with_dark(estimator, dataset, boxes):
    """Replace `predict_dataset`, so that a row's score shows which decoder it used."""
    offset = 0 if estimator.config.decoder.subpixel == "dark" else 500
    return [
        {
            "image_id": image.id,
            "category_id": 1,
            "keypoints": (keypoints + offset).ravel().tolist(),
            "score": 1,
        }
        for image in dataset.images
        for keypoints in image.labelled_keypoints
    ]


def test_full_scale_rows_equal_paper_recipes():
    hrnet, _, context, _, crnet_w32 = list_full_scale_recipes("components")
    assert crnet_w32 == load_recipe("coco_w32") == list_full_scale_recipes("alpha")[3]
    assert get_network(hrnet) == get_network(load_recipe("coco_hrnet_w32"))
    assert list_full_scale_recipes("decoding")[0] == hrnet
    paper, fast, _ = list_full_scale_recipes("recipe")
    assert (paper, replace_tags(fast)) == (crnet_w32, load_recipe("coco_w32_fast"))

    input_size_recipes = list_full_scale_recipes("input-size")
    assert input_size_recipes[4:] == [hrnet, context]
    assert [recipe.input_size for recipe in input_size_recipes[::2]] == [256, 384, 512]

    names = "coco_simple_baseline_r50", "coco_clgs_no_gc", "coco_clgs"
    expected_networks = [get_network(load_recipe(name)) for name in names]
    assert [get_network(recipe) for recipe in list_full_scale_recipes("clgs")] == expected_networks


def test_additional_studies_share_runs_with_paper_studies():
    hrnet, *_, crnet = list_full_scale_recipes("components")
    assert list_full_scale_recipes("tag-weights")[0] == hrnet
    peak_recipes = list_full_scale_recipes("peaks")
    assert {replace(recipe, decoder=crnet.decoder) for recipe in peak_recipes} == {crnet}
    assert len(set(peak_recipes)) == 4


def test_grouping_rows_differ_only_in_method():
    tags, cid_head, with_prior = list_full_scale_recipes("grouping")
    assert get_network(with_prior) == get_network(load_recipe("coco_w32_cid"))
    assert cid_head.head == load_recipe("coco_hrnet_w32_cid").head
    for name in ("epochs", "input_size", "augmentation", "decoder.max_people"):
        assert tags.get_setting(name) == cid_head.get_setting(name) == with_prior.get_setting(name)
    assert replace(tags.optimizer, clip_norm=20) == cid_head.optimizer == with_prior.optimizer


def test_plot_omits_paper_panel_without_paper_scores():
    results = [RowResult("no paper score", None, [50, 52], [50, 52])]
    content = render_plot(results)
    svg = ElementTree.fromstring(content)
    assert (count_markers(svg, "measured"), count_markers(svg, "paper")) == (2, 0)
    assert "no paper score" in [element.text for element in svg.findall(".//{*}text")]
    assert render_plot(results) == content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("clgs", "--scale", "photos"), "has the scales small and full"),
        (("peaks", "--scale", "photos"), "--scale photos needs --data"),
        (("peaks", "--boxes", "boxes.json"), "bottom-up models, which take no --boxes"),
        (("peaks", "--seeds", 1, 1), "--seeds must be distinct, got [1, 1]"),
    ],
)
def test_ablate_rejects_invalid_flags(tmp_path, arguments, message):
    run_crnet("ablate", "--workdir", tmp_path, *arguments).assert_fails_with(message)


def test_ablate_requires_validation_data(tmp_path):
    data = write_dataset(tmp_path / "data")
    result = run_crnet(
        "ablate", "peaks", "--workdir", tmp_path / "runs", "--data", data, "--val-data", "none"
    )
    result.assert_fails_with("no images to score")


def test_new_setting_at_default_does_not_rename_run():
    before = get_changed_settings({"a": {"b": 1, "c": (2,)}}, {"a": {"b": 0, "c": (2,)}})
    after = get_changed_settings(
        {"a": {"b": 1, "c": (2,), "new": 0}}, {"a": {"b": 0, "c": (2,), "new": 0.0}}
    )
    assert before == after == {"a.b": 1}


@pytest.mark.parametrize(
    ("recipe_name", "digest"), [("small_crnet", "bf40b93bdda5"), ("small_clgs", "8380c7458fbf")]
)
def test_run_directory_matches_earlier_releases(recipe_name, digest):
    dataset = SimpleNamespace(compute_fingerprint=lambda: "fingerprint")
    runner = StudyRunner(Path("runs"), dataset, dataset)
    assert runner.get_run_directory(load_recipe(recipe_name)).name == digest


def test_rows_share_runs_and_study_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.cli.ablate.SYNTHETIC_IMAGE_COUNTS", {"train": 8, "val": 2})
    monkeypatch.setattr("experiments.ablation.runs.jax.clear_caches", lambda: None)
    monkeypatch.setattr(
        "experiments.ablation.runs.predict_dataset", predict_ground_truth_only_with_dark
    )
    command = "ablate", "decoding", "--workdir", tmp_path, *TINY_FLAGS, "--steps", 1, "--seeds", 0
    rows = run_crnet(*command).json["rows"]
    assert len(list((tmp_path / "runs").iterdir())) == 2
    assert [row["scores"] for row in rows] == [[0], [0], [pytest.approx(100)], [0]]
    assert "| DARK | 66.4 | 100.0 |" in (tmp_path / "decoding.md").read_text()
    svg = ElementTree.parse(tmp_path / "decoding.svg")
    assert (count_markers(svg, "measured"), count_markers(svg, "paper")) == (4, 4)

    next(tmp_path.glob("runs/*/scores/*")).unlink()
    resumed = run_crnet(*command)
    assert json.loads(resumed.stdout)["rows"] == rows
    assert "compiling" not in resumed.stderr


def test_crowds_vary_in_size_and_occlusion_and_noise_affects_only_labels():
    annotations = []
    for seed in range(40):
        image, clean = generate_crowd_sample(np.random.default_rng(seed), noisy_labels=False)
        noisy_image, noisy = generate_crowd_sample(np.random.default_rng(seed), noisy_labels=True)
        assert (image == noisy_image).all()
        assert clean[0]["keypoints"] != noisy[0]["keypoints"]
        annotations += clean
    visibility = np.array([annotation["keypoints"][2::3] for annotation in annotations])
    areas = [annotation["area"] for annotation in annotations]
    assert 0.03 < (visibility == 1).mean() < 0.3
    assert (visibility == 0).any()
    assert max(areas) > 12 * min(areas)
