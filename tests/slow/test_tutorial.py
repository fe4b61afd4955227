"""Runs docs/tutorial.md, with a small network from random weights."""

import re
import runpy
import shlex

import numpy as np
import pandas as pd

from tests.helpers.extensions import read_code_block
from tests.helpers.support import ROOT, run_crnet, run_python

SCRIPT = ROOT / "examples" / "animal_project" / "write_project.py"
SMALL_SCALE_FLAGS = (
    *("--init", "none", "--steps", 300, "--network.width", 8, "--network.depths", 1, 1, 1, 1),
    *("--network.head-widths", 16, 16, 16, "--optimizer.learning-rate", 1e-2),
)


def test_tutorial_recovers_both_trajectories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python(SCRIPT, tmp_path).status == 0
    text = (ROOT / "docs" / "tutorial.md").read_text()
    for command in map(shlex.split, re.findall(r"^crnet (.*)", text, re.MULTILINE)):
        result = run_crnet(*command, *(SMALL_SCALE_FLAGS if command[0] == "train" else ()))
        assert result.status == 0, result.stderr
    result = run_python("-c", read_code_block("tutorial.md", "savefig"), cwd=tmp_path)
    assert result.status == 0, result.stderr
    assert (tmp_path / "trajectories.png").exists()

    example = runpy.run_path(str(SCRIPT))
    times = np.arange(example["VIDEO_FRAME_COUNT"]) / example["FRAME_RATE"]
    expected = np.stack([example["compute_poses"](time) for time in times])
    table = pd.read_csv("out/session1.mp4.dlc.csv", header=[0, 1, 2, 3], index_col=0)
    actual = table.to_numpy().reshape(*expected.shape[:-1], 3)[..., :2]
    # The order of the identities is arbitrary, but must hold for the whole video.
    errors = [
        np.linalg.norm(actual[:, order] - expected, axis=-1).mean() for order in ([0, 1], [1, 0])
    ]
    assert min(errors) < 3
