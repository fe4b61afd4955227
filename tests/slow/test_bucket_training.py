"""Workdirs, models and datasets on gs://, which a `FakeBucket` on loopback serves."""

import signal

import pytest

from tests.helpers.runs import get_small_run_command, read_weight_bytes
from tests.helpers.support import run_crnet, write_dataset

SHORT_LEASE = {"crnet_jax.training.workdir_lock:RENEWAL_SECONDS": 0.5}
WORKDIR = "gs://team/runs/paws"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=30)


@pytest.fixture
def start_client(bucket, start_process):
    """A function that starts a `crnet` command whose storage clients connect to `bucket`."""
    return lambda *command: start_process(
        command, environment=bucket.environment, constants=SHORT_LEASE
    )


@pytest.fixture
def run_client(start_client):
    """As `start_client`, but the function waits for the command's `Result`."""
    return lambda *command: start_client(*command).wait_for_result()


def test_run_trains_resumes_and_evaluates_in_a_bucket(
    data, bucket, start_client, run_client, tmp_path
):
    assert run_crnet("data", "prepare", data, "--out", tmp_path / "paws").json
    for path in (tmp_path / "paws").iterdir():
        bucket.put_object(f"paws/{path.name}", path.read_bytes())
    flags = "--steps", 40, "--every.validate", 40
    command = get_small_run_command("gs://team/paws", WORKDIR, *flags)

    suspended = start_client(*command, "--every.checkpoint", 2)
    suspended.wait_for_steps(7)
    suspended.send_signal(signal.SIGSTOP)  # simulates a suspended or disconnected machine
    result = run_client(*command, "--profile")
    assert result.json["model"] == f"{WORKDIR}/best" and "resuming from step" in result.stderr
    assert "the workdir is locked" in result.stderr
    final_objects = dict(bucket.objects)
    suspended.send_signal(signal.SIGCONT)
    assert suspended.wait_for_result().status == 1
    model_prefixes = "runs/paws/best", "runs/paws/last"
    model_files = [name for name in final_objects if name.startswith(model_prefixes)]
    assert len(model_files) == 4
    assert all(bucket.objects[name] == final_objects[name] for name in model_files)

    assert run_crnet(*get_small_run_command(data, tmp_path / "local", *flags)).json
    local_weights = read_weight_bytes(tmp_path / "local")
    assert final_objects["runs/paws/last/model.safetensors"] == local_weights
    for fragment in ("held_out.json", "events.out", ".xplane.pb"):
        assert any(fragment in name for name in final_objects), fragment
    assert len({name.split("/")[3] for name in final_objects if "/checkpoints/" in name}) == 2
    assert "runs/paws/.lock" not in final_objects

    result = run_client("eval", WORKDIR, "--data", "gs://team/paws", "--split", "held-out")
    assert result.json["images"] == 3
    run_client(*command, "--seed", 1).assert_fails_with("seed was 0 and is now 1")
    warm_start_flags = "--steps", 40, "--init", WORKDIR, "--stop-at", 1
    result = run_client(*get_small_run_command(data, tmp_path / "warm", *warm_start_flags))
    assert f"loaded from {WORKDIR}" in result.stderr


def test_locked_workdir_and_inaccessible_bucket_are_reported(
    data, bucket, start_client, run_client
):
    command = get_small_run_command(data, WORKDIR, "--steps", 10**6, "--every.checkpoint", 100)
    lock_holder = start_client(*command)
    lock_holder.wait_for_steps(1)
    run_client(*command).assert_fails_with(f"{WORKDIR}: another process is training")
    bucket.is_forbidden = True
    lock_holder.wait_for_result().assert_fails_with(f"{WORKDIR} cannot be written", "no access")
    run_client(*command).assert_fails_with(WORKDIR, "credentials", "Forbidden")
    bucket.is_forbidden = False
    result = run_client(*get_small_run_command(data, "gs://teem/run"))
    result.assert_fails_with("gs://teem/run", "not exist")


def test_uncommitted_or_corrupt_checkpoint_is_not_resumed(data, bucket, run_client):
    flags = "--every.checkpoint", 2, "--keep-checkpoints", 3, "--stop-at", 6
    command = get_small_run_command(data, WORKDIR, *flags)
    assert run_client(*command).json
    del bucket.objects["runs/paws/checkpoints/6/commit_success.txt"]
    bucket.put_object("runs/paws/checkpoints/4/default/manifest.ocdbt", b"corrupt")
    result = run_client(*command)
    assert result.json["step"] == 6 and "resuming from step 2" in result.stderr
    assert bucket.objects["runs/paws/damaged-4-1/default/manifest.ocdbt"] == b"corrupt"
