"""The setup of fine-tuning. tests/slow/test_custom_dataset_training.py runs it."""

import pytest

from experiments.api import load_recipe
from experiments.api.initialization import apply_init_shape
from tests.helpers.support import TINY_FLAGS, run_crnet


@pytest.mark.parametrize(
    ("dataset_name", "fragments"),
    [
        ("coco_annotator", ["290 of 290 images", "--images DIR", "images_001.jpg"]),
        ("cvat/no_annotations_person_keypoints_train.json", ["no labelled keypoints"]),
    ],
)
def test_incomplete_export_error_names_what_is_missing(
    real_data, tmp_path, dataset_name, fragments
):
    paths = "--data", real_data / "formats" / dataset_name, "--workdir", tmp_path
    result = run_crnet("train", "finetune", *paths, *TINY_FLAGS, "--val-data", "none")
    result.assert_fails_with(*fragments)


def test_finetune_defaults_to_the_pretrained_higherhrnet():
    recipe = apply_init_shape(load_recipe("finetune"), stored=None)
    expected = load_recipe("coco_higherhrnet_w32")
    assert (recipe.backbone, recipe.head) == (expected.backbone, expected.head)
    assert recipe.input_size == 512


def test_finetune_takes_the_network_and_input_size_from_init(model):
    recipe = apply_init_shape(load_recipe("finetune", {"network.refined": False}, init=model), None)
    expected = load_recipe("demo", {"network.refined": False})
    assert (recipe.backbone, recipe.head) == (expected.backbone, expected.head)
    assert recipe.input_size == expected.input_size
