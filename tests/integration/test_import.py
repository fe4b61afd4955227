"""`crnet import` on small bottom-up checkpoints. Full-size ones are in test_weight_parity.py."""

import argparse
import sys
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import crnet_jax
from crnet_jax.io.model_io import read_config, read_model
from tests.helpers.checkpoints import (
    MakedirsPayload,
    add_key_prefixes,
    create_classifier_state_dict,
    create_higherhrnet_state_dict,
    create_mmpose_wrapper,
    create_state_dict,
    get_bottom_up_hrnet_shapes,
    save_pth,
)
from tests.helpers.support import PAWS, TINY_NETWORK_FLAGS, run_crnet, write_dataset

HIGHERHRNET_STATE_DICT = create_higherhrnet_state_dict()
HRNET_STATE_DICT = create_state_dict(get_bottom_up_hrnet_shapes())


def import_file(path, output_directory, *flags, recipe="coco_higherhrnet_w32"):
    return run_crnet("import", recipe, path, "--out", output_directory, *TINY_NETWORK_FLAGS, *flags)


def import_state_dict(state_dict, output_directory, *flags, **options):
    path = output_directory.with_suffix(".safetensors")
    save_file(state_dict, path)
    return import_file(path, output_directory, *flags, **options)


def read_imported_weights(result):
    return (Path(result.json["model"]) / "model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def expected_weights(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("plain") / "model"
    return read_imported_weights(import_state_dict(HIGHERHRNET_STATE_DICT, output_directory))


@pytest.fixture
def history_buffer(monkeypatch):
    """An object that pickles as MMEngine's `HistoryBuffer` does: with arrays and its methods."""
    module_name = "mmengine.logging.history_buffer"
    module = types.ModuleType(module_name)
    exec("class HistoryBuffer:\n    def mean(self): ...", vars(module))
    for name in ("mmengine", "mmengine.logging", module_name):
        monkeypatch.setitem(sys.modules, name, module)
    buffer = module.HistoryBuffer()
    vars(buffer).update(log=np.arange(3.0), empty=np.array([]), methods=[type(buffer).mean])
    return buffer


@pytest.mark.parametrize(
    "prefixes",
    [
        ["module."],
        ["1."],
        ["module.1."],
        ["backbone.", "keypoint_head."],
        ["module.backbone.", "module.head."],
    ],
)
def test_known_prefixes_load_without_torch(tmp_path, monkeypatch, expected_weights, prefixes):
    monkeypatch.setitem(sys.modules, "torch", None)
    state_dict = add_key_prefixes(HIGHERHRNET_STATE_DICT, *prefixes)
    result = import_state_dict(state_dict, tmp_path / "model")
    assert read_imported_weights(result) == expected_weights


def test_mmpose_final_layer_maps_to_first_output_layer(tmp_path):
    renamed = {
        key.replace("final_layers.0", "final_layer"): value
        for key, value in HRNET_STATE_DICT.items()
    }
    mmpose_state_dict = add_key_prefixes(renamed, "backbone.", "head.")
    mmpose_state_dict["data_preprocessor.mean"] = np.ones(3)
    expected = import_state_dict(HRNET_STATE_DICT, tmp_path / "authors", recipe="coco_hrnet_w32")
    actual = import_state_dict(mmpose_state_dict, tmp_path / "mmpose", recipe="coco_hrnet_w32")
    assert read_imported_weights(actual) == read_imported_weights(expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_dtypes_are_converted_to_float32(tmp_path, dtype):
    state_dict = {key: value.astype(dtype) for key, value in HIGHERHRNET_STATE_DICT.items()}
    assert import_state_dict(state_dict, tmp_path / "model").json
    bias = read_model(tmp_path / "model").variables["params"]["head"]["bias"]
    expected = state_dict["final_layers.0.bias"].astype(np.float32)
    np.testing.assert_array_equal(bias, expected, strict=True)


@pytest.mark.parametrize("legacy", [False, True])
def test_pth_loads_with_metadata_of_training_tools(
    tmp_path, expected_weights, history_buffer, legacy, monkeypatch
):
    add_metadata = create_mmpose_wrapper(
        dataset_meta={"sigmas": np.ones(17, "f4")}, best_score=np.float64(0.6)
    )
    wrappers = [
        lambda state_dict: state_dict,
        lambda state_dict: add_metadata(state_dict) | {"message_hub": {"loss": history_buffer}},
        lambda state_dict: {"state_dict": state_dict, "epoch": 3, "args": argparse.Namespace(lr=1)},
    ]
    for index, wrap in enumerate(wrappers):
        path = save_pth(tmp_path / "checkpoint.pth.tar", HIGHERHRNET_STATE_DICT, wrap, legacy)
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "torch", None)
            result = import_file(path, tmp_path / str(index))
        assert read_imported_weights(result) == expected_weights


def test_imported_config_has_reference_settings(tmp_path):
    assert import_state_dict(HRNET_STATE_DICT, tmp_path / "model", recipe="coco_hrnet_w32").json
    config = read_config(tmp_path / "model")
    assert config.heatmaps.sigma == 2  # the recipe's is 1
    assert config.heatmaps.offset == (2, 0.5)
    assert config.decoder.flip
    assert config.decoder.subpixel == "quarter"


@pytest.mark.parametrize(
    ("training_config", "flags", "expected_size"),
    [
        ("", [], 512),
        ("data_cfg = dict(\n    image_size=640,\n    base_size=320)", [], 640),
        ("codec = dict(input_size=(\n    640,\n    640,\n))", [], 640),
        ("image_size=640", ["--input-size", 256], 256),
    ],
)
def test_input_size_comes_from_flag_or_checkpoint(tmp_path, training_config, flags, expected_size):
    wrap = create_mmpose_wrapper(training_config)
    path = save_pth(tmp_path / "a.pth", HIGHERHRNET_STATE_DICT, wrap)
    assert import_file(path, tmp_path / "model", *flags).json["input_size"] == expected_size


def test_other_keypoints_come_from_data_flag(tmp_path):
    state_dict = create_higherhrnet_state_dict(keypoint_count=5)
    output_directory = tmp_path / "model"
    import_state_dict(state_dict, output_directory).assert_fails_with(
        "final_layers.0.bias has the shape (10,), not (34,)"
    )
    data = write_dataset(tmp_path / "data")
    assert import_state_dict(state_dict, output_directory, "--data", data).json
    assert list(read_config(output_directory).skeleton.names) == PAWS


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("layer1.0.bn2.running_var", None, "layer1.0.bn2.running_var is missing"),
        ("final_layers.0.weight", None, "final_layers.0.weight is missing"),
        ("module.stray.weight", np.ones(2), "module.stray.weight is not part"),
        ("classifier.weight", np.ones(2), "classifier.weight is not part"),
        ("conv1.weight", np.ones((4, 3, 7, 7)), "conv1.weight has the shape (4, 3, 7, 7), not"),
        ("module.bn1.bias", np.ones(4), "has both"),
        ("bn1.bias", np.full(4, np.nan), "bn1.bias is not finite"),
    ],
)
def test_error_names_invalid_tensor(tmp_path, key, value, message):
    state_dict = HIGHERHRNET_STATE_DICT | {key: value}
    if value is None:
        del state_dict[key]
    result = import_state_dict(state_dict, tmp_path / "model")
    result.assert_fails_with("model.safetensors", message)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize("legacy", [False, True])
def test_pickle_with_code_is_rejected_without_execution(tmp_path, legacy):
    wrap = create_mmpose_wrapper(note=MakedirsPayload(tmp_path / "executed"))
    path = save_pth(tmp_path / "a.pth", HIGHERHRNET_STATE_DICT, wrap, legacy)
    result = import_file(path, tmp_path / "model")
    result.assert_fails_with("a.pth", "os.makedirs", "not run")
    assert "False" not in result.stderr  # PyTorch's message suggests weights_only=False
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("legacy", [False, True])
def test_corrupt_files_are_rejected(tmp_path, legacy):
    file_bytes = save_pth(tmp_path / "a.pth", HIGHERHRNET_STATE_DICT, legacy=legacy).read_bytes()
    lfs_pointer = b"version https://git-lfs.github.com/spec/v1\n"
    for content in (file_bytes[:-100], file_bytes[:500], b"", b"<!DOCTYPE html>\n", lfs_pointer):
        for path in (tmp_path / "a.pth", tmp_path / "a.safetensors"):
            path.write_bytes(content)
            import_file(path, tmp_path / "model").assert_fails_with(path, "damaged")


def test_usage_errors_name_cause_and_remedy(tmp_path):
    output_directory = tmp_path / "model"
    wrap = create_mmpose_wrapper("use_udp=True")
    path = save_pth(tmp_path / "a.pth", HIGHERHRNET_STATE_DICT, wrap)
    import_file(path, output_directory).assert_fails_with("UDP", "--init")
    import_file(tmp_path / "typo.pth", output_directory).assert_fails_with("typo.pth: no such")
    import_file(save_pth(path, {}), output_directory).assert_fails_with("no tensors")

    result = import_state_dict(HIGHERHRNET_STATE_DICT, output_directory, recipe="coco_w32")
    result.assert_fails_with("train coco_w32 --init")
    result = run_crnet("import", "coco_dinov2_s", path, "--out", output_directory)
    result.assert_fails_with("spatial softmax", "train coco_dinov2_s --init")
    result = import_state_dict(HIGHERHRNET_STATE_DICT, output_directory, "--targets.sigma", 3)
    result.assert_fails_with("only --network")
    result = run_crnet("predict", path, __file__, "--out", output_directory)
    result.assert_fails_with("crnet import")


def test_import_does_not_overwrite_existing_model(tmp_path, expected_weights):
    first_result = import_state_dict(HIGHERHRNET_STATE_DICT, tmp_path / "model")
    second_result = import_state_dict(create_classifier_state_dict(), tmp_path / "model")
    second_result.assert_fails_with("already exists and is not a directory without a model")
    assert read_imported_weights(first_result) == expected_weights


@pytest.mark.parametrize(
    "head_keys", [["final_layer.0.weight"], ["head.0.0.0.conv1.weight", "fc.bias"]]
)
def test_classifier_imports_as_backbone_that_cannot_predict(tmp_path, head_keys):
    result = import_state_dict(create_classifier_state_dict(head_keys), tmp_path / "model")
    assert result.json["trunk_only"]
    with pytest.raises(crnet_jax.InputError, match="--init"):
        crnet_jax.load(tmp_path / "model")(np.zeros((8, 8, 3), np.uint8))
