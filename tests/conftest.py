"""The test environment, and the fixtures that several test modules share."""

import contextlib
import os
import runpy
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import settings

pytest.register_assert_rewrite("tests.helpers")

from input_pipeline.synthetic.stick_figures import write_split
from tests.helpers.bucket import serve_bucket
from tests.helpers.loopback import serve_files
from tests.helpers.processes import Process, find_free_address
from tests.helpers.support import ROOT, run_crnet

STORED_MODELS_DIRECTORY = ROOT / "tests" / "data"

# The seeds of `crnet demo`, so each split is a prefix of the demo's split of the same name.
_DEMO_SPLIT_SEEDS = {"val": 1, "test": 2}
_DEMO_IMAGE_COUNT = 20

# Set before JAX is imported, so that the tests share a temporary cache and never use the user's.
_CACHE_DIRECTORY = tempfile.TemporaryDirectory()
os.environ["JAX_COMPILATION_CACHE_DIR"] = _CACHE_DIRECTORY.name
os.environ["CRNET_CACHE_DIR"] = _CACHE_DIRECTORY.name
os.environ["HF_HUB_OFFLINE"] = "1"

# Enable huge pages in subprocesses, because XLA maps its scratch memory again at every step.
os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"


def _pin_worker_to_cores():
    """Give each xdist worker separate cores: 25% more throughput than competing thread pools."""
    worker_name = os.environ.get("PYTEST_XDIST_WORKER")
    if not worker_name or not hasattr(os, "sched_setaffinity"):
        return
    cores = sorted(os.sched_getaffinity(0))
    worker_index = int(worker_name.removeprefix("gw"))
    worker_count = int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    if worker_cores := cores[worker_index::worker_count]:
        os.sched_setaffinity(0, worker_cores)


_pin_worker_to_cores()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign tests that share `demo_run`, or a module's compiled programs, to one xdist worker."""
    for item in items:
        module_path = item.nodeid.partition("::")[0]
        group_name = "demo_run" if "demo_run" in item.fixturenames else module_path
        item.add_marker(pytest.mark.xdist_group(group_name))


def pytest_unconfigure():
    _CACHE_DIRECTORY.cleanup()


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data that the project cannot ship; see docs/development.md."""
    directory = Path(os.environ.get("CRNET_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist; set CRNET_TEST_DATA to the real data directory")
    return directory


@pytest.fixture(scope="session")
def parity_case(real_data, tmp_path_factory):
    """A function from a network name to (random-weight checkpoint, reference input and outputs)."""
    directory = real_data.parent / "parity"
    if not directory.is_dir():
        pytest.skip(f"{directory} does not exist, so there are no reference outputs")
    create_state_dict = runpy.run_path(str(directory / "make_weights.py"))["state_dict"]

    def load_parity_case(name):
        checkpoint_path = tmp_path_factory.mktemp("parity") / f"{name}.safetensors"
        state_dict = create_state_dict(directory / f"{name}.keys.json")
        safetensors.numpy.save_file(state_dict, checkpoint_path)
        return checkpoint_path, np.load(directory / f"{name}.npz")

    return load_parity_case


@pytest.fixture(scope="session")
def parity(parity_case):
    """The `parity_case` of HigherHRNet-W32."""
    return parity_case("higherhrnet_w32")


@pytest.fixture
def hub(monkeypatch):
    """A function that downloads a Hugging Face model and returns its name, or skips the test."""
    import huggingface_hub

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def download_model(name):
        try:
            huggingface_hub.hf_hub_download(name, "model.safetensors")
        except OSError as error:
            pytest.skip(f"cannot download {name}: {error}")
        return name

    return download_model


@pytest.fixture
def server():
    """A `FileServer` on the loopback interface."""
    with serve_files() as file_server:
        yield file_server


@pytest.fixture
def bucket():
    """A `FakeBucket` on the loopback interface."""
    with serve_bucket() as fake_bucket:
        yield fake_bucket


@pytest.fixture
def start_process():
    """A function that starts a `Process`, which is closed when the test ends."""
    with contextlib.ExitStack() as stack:

        def create_process(*arguments, **options):
            return stack.enter_context(contextlib.closing(Process(*arguments, **options)))

        yield create_process


@pytest.fixture
def start_hosts(start_process):
    """A function that starts a command once per simulated host, and returns the processes."""

    def start_processes(
        command, host_count=2, per_host_flags=((), ()), process_indices=None, **options
    ):
        address = find_free_address()
        common_arguments = *command, "--coordinator", address, "--num-processes", host_count
        processes = []
        for host_index in range(host_count):
            environment = {"JAX_COORDINATOR_BIND_ADDRESS": address}  # bind to loopback only
            if process_indices:
                environment["TEST_PROCESS_INDEX"] = str(process_indices[host_index])
            arguments = [*common_arguments, "--process-id", host_index, *per_host_flags[host_index]]
            processes.append(start_process(arguments, environment=environment, **options))
        return processes

    return start_processes


@pytest.fixture(scope="session")
def demo_run(tmp_path_factory):
    """The workdir and JSON report of a 700-step `crnet demo`. Only for tests/slow: 3 minutes."""
    workdir = tmp_path_factory.mktemp("demo")
    return workdir, run_crnet("demo", "--workdir", workdir, "--steps", 700).json


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A workdir with the stored bottom-up model in `best/`, and val and test data in `figures/`."""
    workdir = tmp_path_factory.mktemp("demo_model")
    shutil.copytree(STORED_MODELS_DIRECTORY / "demo_model", workdir / "best")
    for split, seed in _DEMO_SPLIT_SEEDS.items():
        write_split(workdir / "figures", split, _DEMO_IMAGE_COUNT, seed)
    return workdir


@pytest.fixture(scope="session")
def top_down_model(tmp_path_factory):
    """A workdir with the stored top-down model in `best/`."""
    workdir = tmp_path_factory.mktemp("demo_clgs_model")
    shutil.copytree(STORED_MODELS_DIRECTORY / "demo_clgs_model", workdir / "best")
    return workdir


@pytest.fixture(scope="session")
def image_paths(model):
    """The sorted paths of the synthetic test images of `model`."""
    return sorted((model / "figures" / "test").glob("*.jpg"))
