"""Remote URLs that the commands reject. tests/slow/test_bucket_training.py trains on gs://."""

from tests.helpers.runs import get_small_run_command
from tests.helpers.support import run_crnet, write_dataset


def test_workdir_rejects_other_url_schemes(server, tmp_path):
    result = run_crnet(*get_small_run_command(write_dataset(tmp_path), f"{server.url}/run"))
    result.assert_fails_with("only local paths and gs://")
    assert not server.downloads


def test_predict_rejects_an_output_directory_in_a_bucket(bucket, tmp_path, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    image_directory = write_dataset(tmp_path / "data").parent
    result = run_crnet("predict", tmp_path, image_directory, "--out", "gs://team/runs/paws")
    result.assert_fails_with("must be a local path")
    assert not bucket.objects
