"""`crnet demo`, from synthetic data to a trained model's score and visualizations."""

from pathlib import Path


def test_demo_learns_and_writes_visualizations(demo_run):
    workdir, report = demo_run
    assert report["AP"] > 0.5 and report["images"] == 200
    assert Path(report["pictures"]) == workdir / "pictures"
    assert len(list((workdir / "pictures").glob("*.jpg"))) == 12
