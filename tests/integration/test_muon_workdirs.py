import json
import shutil

import pytest

from tests.helpers.runs import read_logged_scalars
from tests.helpers.support import ROOT, run_crnet

FORMATS = ROOT / "tests" / "formats"


@pytest.mark.parametrize(("version", "flags"), [("v1", ()), ("v2", ("--loss.pull-weight", 2e-4))])
def test_stored_muon_run_resumes_with_losses_of_its_release(tmp_path, version, flags):
    """Each sample is at step 100 of 104. Releases 0.5 and 0.7 wrote them, and logged the losses.

    Their recipe had tags, with equal pull and push weights.
    """
    expected = json.loads((FORMATS / "muon" / "expected.json").read_text())
    workdir = shutil.copytree(FORMATS / "muon" / version, tmp_path / "run")
    data = FORMATS / "v1" / "labels.json"
    result = run_crnet(*expected["command"], "--data", data, "--workdir", workdir, *flags)
    assert result.json["step"] == 104

    losses = list(read_logged_scalars(workdir)["train/loss"].values())
    assert losses == pytest.approx(expected["losses"][version], rel=1e-4)
