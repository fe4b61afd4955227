"""The memory estimate of --dry-run, against XLA's own and against the documented commands."""

import re
import shlex

import pytest

from tests.helpers.runs import get_small_run_command, read_logged_scalars
from tests.helpers.support import ROOT, run_crnet, write_dataset


def test_estimate_bounds_the_xla_allocation_and_remat_reduces_it(tmp_path):
    data = write_dataset(tmp_path / "data", image_count=30)
    xla_megabytes = {}
    gradient_norms = {}
    for remat_flag in ("--no-remat", "--remat"):
        workdir = tmp_path / remat_flag
        flags = "--input-size", 256, "--network.blocks", 3, "--steps", 1, remat_flag
        command = get_small_run_command(data, workdir, *flags)
        report = run_crnet(*command, "--dry-run").json
        min_bytes, max_bytes = report["bytes_per_device"]
        prefetched_bytes = report["memory"]["batches"] * 3 / 4  # XLA counts only the current batch
        match = re.search(r"XLA plans (\d+) MB", run_crnet(*command).stderr)
        xla_megabytes[remat_flag] = int(match[1])
        assert min_bytes < 1e6 * xla_megabytes[remat_flag] + prefetched_bytes < max_bytes
        gradient_norms[remat_flag] = read_logged_scalars(workdir)["train/gradient_norm"]
    assert xla_megabytes["--remat"] < 0.7 * xla_megabytes["--no-remat"]
    assert gradient_norms["--remat"] == pytest.approx(gradient_norms["--no-remat"], rel=1e-4)


def test_documented_commands_fit_their_devices(tmp_path):
    """Each training command in docs/pods.md follows a comment that names its devices."""
    text = (ROOT / "docs" / "pods.md").read_text().replace("\\\n", " ")
    pattern = r"# (\d+) devices? of (\d+) GB(?:.*\n){1,2}?.*crnet (train [^>\n]*)"
    commands = re.findall(pattern, text)
    assert len(commands) == len(re.findall(r"crnet train \w+ --data", text)) >= 4
    data = write_dataset(tmp_path, list(map(str, range(17))))
    for device_count, gigabytes, command in commands:
        arguments = shlex.split(re.sub(r"--(data|workdir) \S+", "", command))
        report = run_crnet(
            *arguments, "--data", data, "--val-data", "none", "--dry-run", "--devices", device_count
        ).json
        assert report["bytes_per_device"][1] < 1e9 * int(gigabytes), command
