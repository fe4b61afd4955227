"""Training and evaluation in two processes."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import crnet_jax
from crnet_jax.models.variables import compute_checksum
from experiments.api import load_recipe
from experiments.api.training_task import create_recipe_transform
from tests.helpers.processes import collect_sample_hashes, find_free_address, hash_image
from tests.helpers.runs import (
    get_small_run_command,
    list_checkpoint_steps,
    read_checkpoint,
    read_logged_scalars,
    read_weight_bytes,
)
from tests.helpers.support import (
    TINY_FLAGS,
    read_coco,
    run_crnet,
    run_python,
    write_dataset,
    write_json_file,
)

SHORT_TIMEOUTS = {
    "crnet_jax.distributed.launch:HEARTBEAT_SECONDS": 10,
    "crnet_jax.distributed.failure:_SHUTDOWN_TIMEOUT_SECONDS": 1,
}

# A plugin that logs the estimator which `train` returns in each process.
LOG_ESTIMATOR_PLUGIN = """
import sys

from crnet_jax.models.variables import compute_checksum
from experiments.api import training

train = training.train


def train_and_log_estimator(*arguments, **options):
    estimator = train(*arguments, **options)
    checksum = compute_checksum(estimator.variables)
    print(f"returned {estimator.model_directory} {checksum} {estimator.config}", file=sys.stderr)
    return estimator


training.train = train_and_log_estimator
"""


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("paws"), image_count=30)


def assert_trees_close(actual_tree, expected_tree, rtol, atol):
    """Compare the L2 norm of each leaf's error with the norm of the expected leaf."""
    leaves = jax.tree.leaves(actual_tree), jax.tree.leaves(expected_tree)
    for actual, expected in zip(*leaves, strict=True):
        assert np.linalg.norm(actual - expected) <= rtol * np.linalg.norm(expected) + atol


def test_two_hosts_of_two_devices_match_one_device(data, tmp_path, start_process, start_hosts):
    """The samples are identical, and the first step agrees up to rounding error.

    The relative tolerance is 1e-5 for the loss and BN statistics, and 1e-3 for each gradient.
    """
    single_workdir, pod_workdir = tmp_path / "single", tmp_path / "pod"
    command = "train", "coco_w32", "--data", data, *TINY_FLAGS, "--steps", 3
    command += "--every.log", 1, "--every.checkpoint", 1, "--keep-checkpoints", 3
    single = start_process([*command, "--workdir", single_workdir])
    hosts = start_hosts([*command, "--workdir", pod_workdir], device_count=2)
    primary, secondary = (host.wait_for_result() for host in hosts)
    assert single.wait_for_result().json["step"] == primary.json["step"] == 3
    assert "4 x cpu of 2 hosts" in primary.stderr and "validation AP" in primary.stderr
    assert (secondary.status, secondary.stdout) == (0, "") and "training on" not in secondary.stderr
    assert len(list((pod_workdir / "logs").iterdir())) == 1

    assert collect_sample_hashes(hosts) == collect_sample_hashes([single])
    for host in hosts:
        assert [len(entry["samples"]) for entry in host.steps] == [2, 2, 2]
    expected, actual = read_logged_scalars(single_workdir), read_logged_scalars(pod_workdir)
    for name in ("train/loss", "train/gradient_norm"):
        assert actual[name][1] == pytest.approx(expected[name][1], rel=1e-5)
        # Adam scales gradients that are only rounding error to full steps, so later steps diverge.
        assert actual[name] == pytest.approx(expected[name], rel=1e-2) and len(actual[name]) == 3

    expected_state = read_checkpoint(single_workdir, 1)
    actual_state = read_checkpoint(pod_workdir, 1)
    assert_trees_close(actual_state["batch_stats"], expected_state["batch_stats"], 1e-5, 1e-7)
    # After one step, Adam's first moment is 0.1 times the gradient.
    atol = 1e-6 * 0.1 * expected["train/gradient_norm"][1]
    assert_trees_close(
        actual_state["optimizer"]["mu"], expected_state["optimizer"]["mu"], 1e-3, atol
    )


def test_train_returns_the_final_model_in_every_process(data, tmp_path, start_hosts):
    plugin_path, workdir = tmp_path / "log_estimator.py", tmp_path / "run"
    plugin_path.write_text(LOG_ESTIMATOR_PLUGIN)
    hosts = start_hosts(get_small_run_command(data, workdir, "--steps", 2, "--plugin", plugin_path))
    results = [host.wait_for_result() for host in hosts]
    estimator = crnet_jax.load(workdir)
    checksum = compute_checksum(estimator.variables)
    for result in results:
        assert result.status == 0, result.stderr
        assert f"returned {workdir / 'last'} {checksum} {estimator.config}" in result.stderr


def test_slurm_tasks_match_the_ap_of_one_device_and_count_each_image_once(model, tmp_path):
    image_directory = model / "figures" / "val"
    content = json.loads(next((model / "figures").rglob("*val*.json")).read_text())
    content["images"] = content["images"][:11]  # not divisible by the host or device count
    image_ids = {image["id"] for image in content["images"]}
    content["annotations"] = [a for a in content["annotations"] if a["image_id"] in image_ids]
    command = "eval", model, "--data", write_json_file(tmp_path / "val.json", content)
    address = find_free_address()

    def run_task(task_index):
        """Run one Slurm task, which has only the images of its own shard."""
        shard_directory = tmp_path / str(task_index)
        shard_directory.mkdir()
        for image in content["images"][task_index::2]:
            shutil.copy(image_directory / image["file_name"], shard_directory)
        return run_python(
            *("-m", "experiments", *command, "--images", shard_directory),
            *("--out", tmp_path / f"{task_index}.json", "--json"),
            device_count=2,
            JAX_COORDINATOR_PORT=address.partition(":")[2],
            JAX_COORDINATOR_BIND_ADDRESS=address,
            SLURM_JOB_ID=1,
            SLURM_STEP_NODELIST="127.0.0.1",
            SLURM_NTASKS=2,
            SLURM_STEP_NUM_TASKS=2,
            SLURM_PROCID=task_index,
            SLURM_LOCALID=task_index,
        )

    def read_image_ids(file_name):
        return [entry["image_id"] for entry in json.loads((tmp_path / file_name).read_text())]

    with ThreadPoolExecutor() as pool:
        primary, secondary = pool.map(run_task, (0, 1))
    single = run_crnet(*command, "--images", image_directory, "--out", tmp_path / "single.json")
    assert primary.json["AP"] == pytest.approx(single.json["AP"], abs=1e-6)
    assert single.json["AP"] > 0.3
    assert (secondary.status, secondary.stdout) == (0, "") and not (tmp_path / "1.json").exists()
    assert read_image_ids("0.json") == read_image_ids("single.json")


def test_killed_run_resumes_on_other_layouts_with_the_same_samples(data, tmp_path, start_hosts):
    recipe = load_recipe("coco_hrnet_w32", input_size=32)
    stream = create_recipe_transform(recipe, read_coco(data)).create_stream(seed=0)
    checked_steps = set()
    first_steps = []
    layouts = (1, 1, "--workers", 2), (2, 1), (1, 2, "--accumulate", 2), (2, 1, "--workers", 1)
    for host_count, device_count, *flags in layouts:
        command = get_small_run_command(data, tmp_path, "--every.checkpoint", 2, *flags)
        hosts = start_hosts(command, host_count, device_count=device_count)
        hosts[0].wait_for_steps(7)
        for host in hosts:
            host.send_signal(signal.SIGKILL)
        for host in hosts:
            host.wait_for_result()
        first_steps.append(hosts[0].steps[0]["step"])
        last_common_step = min(host.steps[-1]["step"] for host in hosts)
        for step, hashes in collect_sample_hashes(hosts).items():
            if step <= last_common_step:
                rows = range(4 * (step - 1), 4 * step)
                assert hashes == [hash_image(stream[row].sample.image) for row in rows], step
                checked_steps.add(step)
    assert first_steps == sorted(set(first_steps))
    assert checked_steps == set(range(1, max(checked_steps) + 1))


@pytest.mark.parametrize(("host_index", "signal_number"), [(1, signal.SIGTERM), (0, signal.SIGINT)])
def test_signal_to_one_host_stops_both_at_the_same_step(
    data, tmp_path, start_hosts, host_index, signal_number
):
    hosts = start_hosts(get_small_run_command(data, tmp_path))
    hosts[host_index].wait_for_steps(3)
    hosts[host_index].send_signal(signal_number)
    results = [host.wait_for_result(60) for host in hosts]
    (step,) = {host.steps[-1]["step"] for host in hosts}
    assert [result.status for result in results] == [130, 130]
    assert list_checkpoint_steps(tmp_path) == [step] and f"saved step {step};" in results[0].stderr


@pytest.mark.parametrize(
    ("host_index", "signal_number", "pattern"),
    [
        (1, signal.SIGKILL, "another host has died"),
        (0, signal.SIGKILL, "another (host has|task) died"),  # JAX may report the failure first
        (1, signal.SIGSTOP, "stopped sending heartbeats"),
    ],
)
def test_failed_host_terminates_the_other_host(
    data, tmp_path, start_hosts, host_index, signal_number, pattern
):
    command = get_small_run_command(data, tmp_path, "--every.checkpoint", 2)
    hosts = start_hosts(command, constants=SHORT_TIMEOUTS)
    hosts[host_index].wait_for_steps(6)
    hosts[host_index].send_signal(signal_number)
    result = hosts[1 - host_index].wait_for_result(60)
    assert result.status != 0 and re.search(pattern, result.stderr), result.stderr
    assert "Traceback" not in result.stderr
    hosts[host_index].close()
    step = list_checkpoint_steps(tmp_path)[-1]
    assert f"resuming from step {step}" in run_crnet(*command, "--stop-at", step + 1).stderr


def test_data_loss_on_one_host_saves_and_is_reported_on_both(data, tmp_path, start_hosts):
    image_directory = shutil.copytree(data.parent, tmp_path / "copy")
    workdir = tmp_path / "run"
    (image_directory / "3.png").write_text("not an image")
    command = get_small_run_command(data, workdir, "--allow-unreadable")
    hosts = start_hosts(command, per_host_flags=[[], ["--images", image_directory]])
    hosts[1].wait_for_steps(45)  # six epochs, in at least one of which host 1 loads 3.png
    shutil.rmtree(image_directory)
    for host in hosts:
        host.wait_for_result(60).assert_fails_with("host 1: ", "in a row cannot be read")
    assert list_checkpoint_steps(workdir) == [hosts[0].steps[-1]["step"]]
    messages = (workdir / "unreadable_images.txt").read_text()
    assert f"{image_directory / '3.png'}: not an image" in messages


def test_hosts_with_different_settings_are_rejected(data, tmp_path, start_hosts):
    command = get_small_run_command(data, tmp_path / "run")
    for host in start_hosts(command, per_host_flags=[[], ["--seed", 5]]):
        host.wait_for_result(60).assert_fails_with("host 1: ", "seed is 5 here and 0 on host 0")
    assert not (tmp_path / "run").exists()


def test_permuted_process_indices_resume_to_the_uninterrupted_weights(data, tmp_path, start_hosts):
    def start_run(name, process_indices):
        command = get_small_run_command(data, tmp_path / name, "--steps", 60)
        return start_hosts(command, process_indices=process_indices)

    assert [host.wait_for_result().status for host in start_run("uninterrupted", None)] == [0, 0]
    hosts = start_run("resumed", (1, 0))
    hosts[1].wait_for_steps(3)
    hosts[1].send_signal(signal.SIGTERM)
    assert [host.wait_for_result().status for host in hosts] == [130, 130]
    (step,) = list_checkpoint_steps(tmp_path / "resumed")
    primary, secondary = (host.wait_for_result() for host in start_run("resumed", (1, 0)))
    assert (primary.json["step"], secondary.status) == (60, 0)
    assert f"resuming from step {step}" in primary.stderr
    assert read_weight_bytes(tmp_path / "resumed") == read_weight_bytes(tmp_path / "uninterrupted")
