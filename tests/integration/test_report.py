"""The HTML report and the CSV file, with names that HTML and spreadsheets would interpret."""

import csv
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from crnet_jax.io.model_io import find_model, read_model, save_model
from tests.helpers.support import run_crnet, write_json_file

SPECIAL_NAMES = ["<script>", "=1+1"]


class ParsedHtml(HTMLParser):
    """The start tags, with their attributes, and the text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.texts = set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.add(data.strip())


@pytest.fixture
def special_character_dataset(model, image_paths, tmp_path, monkeypatch):
    """The working directory: a model and six images, with `SPECIAL_NAMES` among their names."""
    config, variables = read_model(find_model(model))
    keypoint_names = (*SPECIAL_NAMES, *config.skeleton.names[2:])
    config = replace(config, skeleton=replace(config.skeleton, names=keypoint_names))
    save_model(tmp_path / "model", config, variables)
    content = json.loads((model / "figures/annotations/person_keypoints_test.json").read_text())
    content["categories"][0]["keypoints"] = keypoint_names
    content["images"] = content["images"][:6]
    content["annotations"] = [entry for entry in content["annotations"] if entry["image_id"] < 6]
    stems = [*SPECIAL_NAMES, "a", "b", "c", "d"]
    for image, image_path, stem in zip(content["images"], image_paths, stems, strict=False):
        image["file_name"] = shutil.copy(image_path, tmp_path / f"{stem}.jpg").name
    write_json_file(tmp_path / "labels.json", content)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_report_is_self_contained_and_escapes_names(special_character_dataset):
    command = "eval", "model", "--data", "labels.json", "--report"
    for _ in range(2):  # the second run overwrites the first run's report
        scores = run_crnet(*command).json
    html = ParsedHtml(special_character_dataset / "report.html")
    file_names = [f"{name}.jpg" for name in SPECIAL_NAMES]
    assert {*SPECIAL_NAMES, *file_names, f"{scores['AP']:.3f}"} <= html.texts
    assert not any(tag == "script" or "href" in attributes for tag, attributes in html.tags)
    sources = [attributes["src"] for _, attributes in html.tags if "src" in attributes]
    assert len(sources) == 12 and all(source.startswith("data:image/jpeg") for source in sources)
    # The area under the first precision-recall curve is pycocotools' AP50.
    points = next(attributes["points"] for tag, attributes in html.tags if tag == "polyline")
    precisions = [1 - float(y) / 300 for y in re.findall(r",([\d.]+)", points)]
    assert sum(precisions) / 101 == pytest.approx(scores["AP50"], abs=1e-3) and scores["AP50"] > 0.5

    run_crnet(*command, "labels.json").assert_fails_with("not a report")


def test_csv_escapes_formulas(special_character_dataset):
    assert run_crnet("predict", "model", "=1+1.jpg", "<script>.jpg", "--out", "out").json["poses"]
    output_directory = special_character_dataset / "out"
    header, *rows = csv.reader((output_directory / "poses.csv").read_text().splitlines())
    assert {"<script>_x", "'=1+1_x"} <= set(header)
    assert {row[0] for row in rows} == {"'=1+1.jpg", "<script>.jpg"}
    assert json.loads((output_directory / "poses.json").read_text())[0]["file_name"] == "=1+1.jpg"
