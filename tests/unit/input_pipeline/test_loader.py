import itertools
import pickle
import shutil
from contextlib import closing
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from PIL import Image

from crnet_jax import InputError, runtime
from crnet_jax.methods.associative_embedding.config import AssociativeEmbeddingTargetConfig
from crnet_jax.methods.base import create_method
from input_pipeline import loader
from input_pipeline.loader import get_default_worker_count, load_batches
from input_pipeline.transforms.config import BottomUpAugmentationConfig
from input_pipeline.transforms.samples import create_transform
from tests.helpers.support import create_tiny_config, read_coco, run_python, write_dataset


@pytest.fixture
def transform(tmp_path):
    """Samples of six uniform images, with the gray levels 40, 80, ..., 240."""
    dataset = read_coco(write_dataset(tmp_path, image_count=6))
    for index in range(6):
        Image.new("RGB", (80, 60), (40 * index + 40,) * 3).save(tmp_path / f"{index}.png")
    method = create_method(create_tiny_config(dataset.skeleton))
    return create_transform(
        dataset, method, BottomUpAugmentationConfig(), AssociativeEmbeddingTargetConfig()
    )


def read_batches(transform, batch_count, batch_size, **options):
    with closing(load_batches(transform, batch_size, **options)) as stream:
        return list(itertools.islice(stream, batch_count))


def count_distinct_targets(batches):
    profiles = np.concatenate([batch.targets.patches[0].profiles for batch in batches])
    return len(np.unique(profiles, axis=0))


def test_batches_of_one_sample_are_rows_of_larger_batch(transform):
    (expected,) = read_batches(transform, 1, batch_size=2, seed=1)
    batches = read_batches(transform, 2, batch_size=1, seed=1)
    np.testing.assert_array_equal(
        np.concatenate([batch.image for batch in batches]), expected.image
    )


def test_batch_depends_only_on_seed_and_step(transform):
    expected = read_batches(transform, 7, batch_size=4, seed=1)
    resumed = read_batches(transform, 4, batch_size=4, seed=1, first_step=3, worker_count=2)
    jax.tree.map(np.testing.assert_array_equal, resumed, expected[3:])
    (other_seed_batch,) = read_batches(transform, 1, batch_size=4, seed=2)
    assert not np.array_equal(other_seed_batch.image, expected[0].image)


def test_shards_concatenate_to_global_batch_without_duplicates(transform):
    expected = read_batches(transform, 4, batch_size=4, seed=1)[1:]  # two epochs
    options = {"batch_size": 4, "seed": 1, "first_step": 1, "shard_count": 2}
    shards = [read_batches(transform, 3, shard_index=index, **options) for index in (0, 1)]
    batches = jax.tree.map(lambda *arrays: np.concatenate(arrays), *shards)
    jax.tree.map(np.testing.assert_array_equal, batches, expected)
    assert count_distinct_targets(batches) == 12


def test_each_epoch_has_every_image_with_new_order_and_augmentation(transform):
    epochs = read_batches(transform, 3, batch_size=6, seed=0)
    orders = [tuple(epoch.image[:, 32, 32, 0]) for epoch in epochs]
    assert all(sorted(order) == [40, 80, 120, 160, 200, 240] for order in orders)
    assert len(set(orders)) == 3
    assert count_distinct_targets(epochs) == 18


@pytest.mark.parametrize("worker_count", [0, 1])
def test_unreadable_image_is_reported_and_replaced(transform, tmp_path, worker_count):
    (original,) = read_batches(transform, 1, batch_size=6, seed=0)
    (tmp_path / "3.png").write_text("not an image")
    messages = []
    options = {"batch_size": 6, "seed": 0, "worker_count": worker_count}
    (batch,) = read_batches(transform, 1, on_unreadable=messages.append, **options)
    is_changed = (batch.image != original.image).any(axis=(1, 2, 3))
    assert original.image[is_changed, 32, 32, 0].tolist() == [160]
    assert set(messages) == {f"{tmp_path / '3.png'}: not an image in a known format"}

    for path in tmp_path.glob("*.png"):
        path.unlink()
    with pytest.raises(InputError, match=r"in a row.*\.png: No such file"):
        read_batches(transform, 1, **options)


def test_workers_exit_and_clean_up_when_trainer_is_killed(transform, tmp_path):
    (tmp_path / "transform.pickle").write_bytes(pickle.dumps(transform))
    script = """
import os, pathlib, pickle, sys
from input_pipeline.loader import load_batches
transform = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
stream = load_batches(transform, 2, seed=0, worker_count=1)
next(stream)
os.kill(os.getpid(), 9)
"""
    # The worker inherits the output pipes, so this call returns only after it has exited too.
    assert run_python("-c", script, tmp_path / "transform.pickle", TMPDIR=tmp_path).status == -9
    assert not list(tmp_path.glob("crnet-labels-*"))


def test_default_worker_count_is_zero_without_enough_shared_memory(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(runtime, "has_accelerator", lambda: True)
    monkeypatch.setattr(loader, "get_cpu_count", lambda: 4)
    monkeypatch.setattr(loader, "_SHARED_MEMORY_DIRECTORY", tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64e6))
    assert get_default_worker_count(batch_size=4, input_size=512) == 3
    assert get_default_worker_count(batch_size=8, input_size=512) == 0
    assert "too small for 3 loader workers (64 MB free, 101 MB required)" in capsys.readouterr().err
