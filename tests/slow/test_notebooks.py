import re

import nbformat
import pytest
from nbclient import NotebookClient

from tests.helpers.support import ROOT


@pytest.mark.parametrize(("name", "image_count"), [("evaluate", 2), ("inside", 5), ("finetune", 2)])
def test_notebook_runs_and_displays_images(demo_run, tmp_path, monkeypatch, name, image_count):
    for variable, value in {"DEMO": demo_run[0], "WORK": tmp_path, "STEPS": 4}.items():
        monkeypatch.setenv(f"CRNET_{variable}", str(value))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300).execute(cwd=tmp_path)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == image_count
    if name == "evaluate":
        printed = "".join(output.get("text", "") for output in outputs)
        score = float(re.search(r"\] = ([\d.]+)", printed)[1])
        assert score == pytest.approx(demo_run[1]["AP"], abs=0.03)
        api_score = float(re.search(r"AP from evaluate: ([\d.]+)", printed)[1])
        assert api_score == pytest.approx(demo_run[1]["AP"], abs=1e-6)
