"""Outputs under concurrent commands and a full disk, and user text on a terminal."""

import csv
import json

import pytest

from experiments.cli import main
from experiments.reporting.pose_files import PoseFileWriter
from tests.helpers.support import ROOT, run_crnet, run_python, write_dataset

MODEL = ROOT / "tests" / "formats" / "v2" / "bottom_up"


def run_with_file_size_limit(byte_count, *arguments):
    """Run `crnet` so that a write past `byte_count` fails, as on a full disk."""
    code = (
        f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({byte_count},) * 2);"
        "from experiments.cli.main import main; main()"
    )
    return run_python("-B", "-c", code, *arguments, JAX_ENABLE_COMPILATION_CACHE="false")


def test_second_predict_on_one_output_directory_is_rejected(tmp_path):
    command = "predict", MODEL, write_dataset(tmp_path / "data").parent, "--out", tmp_path / "out"
    with PoseFileWriter(tmp_path / "out"):
        result = run_crnet(*command)
    assert result.status == 1 and "poses.json: another process is writing it" in result.stderr
    report = run_crnet(*command).json
    assert (report["images"], report["skipped_files"]) == (4, 1)


def test_full_disk_leaves_valid_pose_files(tmp_path):
    image_directory = write_dataset(tmp_path / "data", image_count=40).parent
    output_directory = tmp_path / "out"
    flags = "--out", output_directory, "--no-draw", "--threshold", 0, "--max-people", 2
    result = run_with_file_size_limit(5000, "predict", MODEL, image_directory, *flags)
    assert result.status == 1 and f"{output_directory}/poses." in result.stderr, result.stderr
    assert "Traceback" not in result.stderr
    header, *rows = csv.reader((output_directory / "poses.csv").read_text().splitlines())
    assert 0 < len(json.loads((output_directory / "poses.json").read_text())) == len(rows)
    assert len(rows[-1]) == len(header)


def test_full_disk_in_data_prepare_names_the_output_directory(tmp_path):
    data = write_dataset(tmp_path / "data")
    result = run_with_file_size_limit(20000, "data", "prepare", data, "--out", tmp_path / "out")
    assert result.status == 1 and f"{tmp_path / 'out'}: cannot be written" in result.stderr
    assert "Traceback" not in result.stderr and [p.name for p in tmp_path.iterdir()] == ["data"]


@pytest.mark.parametrize("flags", [["p.tflite"], ["p.onnx", "--format", "stablehlo"]])
def test_export_rejects_a_suffix_of_another_format(tmp_path, flags):
    result = run_crnet("export", MODEL, "--out", tmp_path / flags[0], *flags[1:])
    assert result.status == 1 and "the formats are stablehlo and onnx" in result.stderr
    assert not any(tmp_path.iterdir())


def test_control_characters_in_file_names_are_escaped(tmp_path, capsys):
    name = "a\x1b[2J\nb.png"
    (tmp_path / name).write_text("not an image")
    for path in tmp_path, tmp_path / f"missing {name}":
        assert main.run(["predict", str(MODEL), str(path), "--out", str(tmp_path / "out")]) == 1
        output = "".join(capsys.readouterr())
        assert r"a\x1b[2J\nb.png" in output and "\x1b" not in output
