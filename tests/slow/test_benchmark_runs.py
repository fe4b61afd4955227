"""End-to-end runs of `python -m benchmarks`, which start a process for each case."""

import pytest

from tests.helpers.support import TINY_FLAGS, run_python


def run_benchmarks(*flags):
    return run_python("-m", "benchmarks", *flags, "--seconds", 0, "--json").json["rows"]


def test_components_run_and_decoders_agree():
    flags = "--only", "decoding", "loader", "inference", "--people", 5, "--side", 256
    rows = run_benchmarks(*flags, *TINY_FLAGS)
    assert len(rows) >= 6
    assert all(row["seconds"] > 0 for row in rows)
    assert rows[1]["remark"].startswith("agrees within")
    assert rows[1]["ratio"] > 0


def test_prediction_agrees_with_pytorch():
    """The poses agree only if the workload's patch adds the synthetic crowd to the outputs."""
    pytest.importorskip("timm")
    rows = run_benchmarks("--only", "photos", "--side", 256)
    assert rows[1]["remark"].startswith("agrees within")
