"""How `open_splits` combines datasets and keeps validation images out of training."""

import shutil

import pytest

from crnet_jax import InputError
from input_pipeline.splits import open_splits
from tests.helpers.exports import export_yolo
from tests.helpers.support import PAWS, write_dataset


def get_image_files(dataset):
    return {image.file for image in dataset.images}


def test_mixed_formats_are_combined_with_a_validation_split_each(tmp_path):
    write_dataset(tmp_path / "a" / "train", image_count=5, seed=1)
    write_dataset(tmp_path / "a" / "valid", image_count=3, seed=2)
    source_path = write_dataset(tmp_path / "source", image_count=20, seed=3)
    export_yolo(source_path, source_path.parent, tmp_path / "b", kpt_names={0: PAWS})
    splits = open_splits([tmp_path / "a", tmp_path / "b"], sigmas=[0.1])
    assert (len(get_image_files(splits.train)), len(get_image_files(splits.validation))) == (
        5 + 18,
        3 + 2,
    )
    assert len({image.id for image in splits.validation.images}) == 5
    assert splits.train.skeleton.sigmas == splits.validation.skeleton.sigmas == (0.1,) * 5

    with pytest.raises(InputError, match=r"c/labels\.json has the keypoints x, y"):
        open_splits([tmp_path / "a", write_dataset(tmp_path / "c", ["x", "y"])])


def test_renamed_copy_of_validation_image_is_removed_from_training(tmp_path):
    train_path = write_dataset(tmp_path / "train", seed=1)
    validation_path = write_dataset(tmp_path / "valid", seed=2)
    shutil.copy(validation_path.parent / "0.png", train_path.parent / "3.png")
    splits = open_splits([tmp_path])
    assert get_image_files(splits.train) == {
        str(train_path.parent / f"{index}.png") for index in range(3)
    }
    assert len(splits.validation.images) == 4


def test_validation_on_training_images_requires_explicit_val_data(tmp_path):
    train_path = write_dataset(tmp_path / "train")
    write_dataset(tmp_path / "valid")
    assert open_splits([tmp_path]).validation is None
    splits = open_splits([train_path], [str(train_path)])
    assert get_image_files(splits.train) == get_image_files(splits.validation)
