"""The benchmark runner and its command line. End-to-end runs are in test_benchmark_runs.py."""

import time
from functools import partial

import numpy as np
import pytest

from benchmarks.runner import AgreementCheck, BenchmarkCase, Workload, run_comparison
from crnet_jax import InputError
from tests.helpers.support import ROOT, TINY_FLAGS, run_python

AGREEMENT = AgreementCheck(lambda baseline, output: abs(baseline - output), tolerance=0.5)


def create_constant_case(name, value, is_baseline=False):
    create_workload = partial(Workload, partial(np.float32, value))
    return BenchmarkCase(name, create_workload, is_baseline=is_baseline)


def test_json_report_has_stable_keys():
    command = "-m", "benchmarks", "--only", "loader", *TINY_FLAGS, "--seconds", 0, "--json"
    report = run_python(*command).json
    assert report.keys() == {"hardware", "rows"}
    (row,) = report["rows"]
    assert list(row) == ["name", "seconds", "images", "first_call_seconds", "ratio", "remark"]
    assert row["seconds"] > 0
    assert row["images"] == 4  # the --batch-size of TINY_FLAGS


def test_peer_with_different_output_is_rejected():
    cases = [create_constant_case("baseline", 1, is_baseline=True), create_constant_case("peer", 2)]
    with pytest.raises(InputError, match="peer differs from that of baseline by 1,"):
        list(run_comparison("constant", cases, AGREEMENT, min_seconds=0))


def test_failed_and_timed_out_cases_are_reported():
    cases = [
        BenchmarkCase("failing", partial(open, ROOT / "absent")),
        BenchmarkCase("slow", partial(time.sleep, 60)),
    ]
    deadline = time.monotonic() + 6
    failed, timed_out = run_comparison("errors", cases, AGREEMENT, min_seconds=0, deadline=deadline)
    assert "FileNotFoundError" in failed.remark
    assert "timed out" in timed_out.remark
    assert failed.seconds is timed_out.seconds is None
