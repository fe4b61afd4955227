import io
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import crnet_jax
from crnet_jax.drawing import draw_poses
from crnet_jax.inference.pipeline import compile_predict_function
from crnet_jax.io.images import read_image
from tests.helpers.support import run_python, write_json_file


@pytest.fixture(scope="module")
def estimator(model):
    return crnet_jax.load(model)


def test_path_pil_image_and_array_give_equal_poses(estimator, image_paths):
    expected = estimator(str(image_paths[0]))
    assert len(expected) > 0
    assert expected.keypoints.shape == (len(expected), 17, 2)
    assert (np.diff(expected.scores) <= 0).all()
    with Image.open(image_paths[0]) as image:
        for source in (image, np.asarray(image)):
            np.testing.assert_array_equal(estimator(source).keypoints, expected.keypoints)


def test_poses_are_in_image_coordinates(estimator, image_paths):
    image = read_image(image_paths[1])
    poses = estimator(image)
    upscaled_poses = estimator(image.repeat(3, axis=0).repeat(3, axis=1))
    np.testing.assert_allclose(upscaled_poses.keypoints[0], 3 * poses.keypoints[0] + 1, atol=0.5)


def test_batching_preserves_order_of_images_with_different_shapes(model, image_paths):
    images = [read_image(path) for path in image_paths[:7]]
    images[1::2] = [image[:192] for image in images[1::2]]
    estimator = crnet_jax.load(model, batch_size=3, precision="float32")
    for image, poses in zip(images, estimator(images), strict=True):
        np.testing.assert_allclose(poses.keypoints[0], estimator(image).keypoints[0], atol=0.01)
    assert estimator([]) == []


def test_black_image_gives_no_poses(estimator):
    image = np.zeros((100, 100, 3), np.uint8)
    poses = estimator(image)
    assert poses.keypoints.shape == (0, 17, 2)
    assert poses.to_coco(1) == []
    np.testing.assert_array_equal(draw_poses(image, poses, estimator.config.skeleton), image)


def test_poses_draw_on_their_image_without_referencing_its_pixels(estimator, image_paths):
    image = read_image(image_paths[2]).repeat(4, axis=0).repeat(4, axis=1)
    poses = estimator(image)
    expected = estimator(image).draw(image)
    assert 0 < (expected != image).any(axis=2).mean() < 0.1
    image[:] = 0  # a camera driver reuses its buffer
    assert np.abs(poses.draw().astype(int) - expected).mean() < 3
    assert len(pickle.dumps(poses)) < 5e4
    assert Image.open(io.BytesIO(poses._repr_png_())).size == (720, 720)
    file_poses = estimator(image_paths[2]).select(np.array([0]))
    np.testing.assert_array_equal(file_poses.draw(), file_poses.draw(image_paths[2]))


@pytest.mark.filterwarnings("ignore:an image longer than 128")
@pytest.mark.parametrize("shape", [(1, 1), (33, 47), (50, 2000), (1, 40_000)])
def test_keypoints_are_inside_image_of_any_shape(estimator, shape):
    poses = estimator(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    assert ((poses.keypoints >= -0.5) & (poses.keypoints <= np.array(shape[::-1]))).all()


def test_image_size_and_instance_count_do_not_cause_recompilation(estimator, image_paths):
    estimator(image_paths[0])
    predict = compile_predict_function(estimator._pipeline.network, estimator._mesh)
    program_count = predict._cache_size()
    for index, path in enumerate(image_paths[:8]):
        estimator(read_image(path)[index * 9 :, index * 9 :])
    assert predict._cache_size() == program_count > 0


def test_forward_supports_jit(estimator):
    outputs = jax.jit(estimator.forward)(np.zeros((2, 64, 96, 3), np.float32))
    assert [maps.shape for maps in outputs.heatmaps] == [(2, 16, 24, 17), (2, 64, 96, 17)]
    assert outputs.tags.shape == (2, 16, 24, 17)
    images = jax.numpy.zeros((2, 64, 96, 3))
    for actual in (estimator.forward(images), jax.jit(lambda: estimator.forward(images))()):
        np.testing.assert_allclose(actual.tags, outputs.tags, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_size": 270}, "nearest is 256"),
        ({"scales": [0.5, 2]}, "include 1"),
        ({"subpixel": "cubic"}, "cubic"),
        ({"flips": True}, "flips"),
        ({"batch_size": 0}, "batch_size must be at least 1, got 0"),
        ({"precision": "fp16"}, "one of 'auto', 'float32', 'bfloat16', got 'fp16'"),
        ({"precision": "int8"}, "precision must be one of .* got 'int8'"),
        ({"precision": None}, "precision must be one of .* got None"),
        ({"detector_label": "dog"}, "takes no detector, got .*detector_label='dog'"),
    ],
)
def test_load_rejects_invalid_settings(model, settings, message):
    with pytest.raises(crnet_jax.InputError, match=message):
        crnet_jax.load(model, **settings)


def test_load_checks_precision_before_locating_model(tmp_path):
    with pytest.raises(crnet_jax.InputError, match="precision must be"):
        crnet_jax.load(tmp_path / "missing", precision="float16")


def test_load_rejects_corrupt_model_directory(model, tmp_path):
    directory = shutil.copytree(model / "best", tmp_path / "copy")
    weights_path, config_path = directory / "model.safetensors", directory / "config.json"
    tensors = safetensors.numpy.load(weights_path.read_bytes())
    bias = tensors.pop("params/head/bias")

    for invalid_tensors, message in [
        (tensors, "params/head/bias is missing"),
        (tensors | {"params/head/bias": bias[:3]}, r"params/head/bias has the shape \(3,\)"),
        (tensors | {"params/head/bias": bias, "unexpected": bias}, "unexpected is not part"),
    ]:
        safetensors.numpy.save_file(invalid_tensors, weights_path)
        with pytest.raises(crnet_jax.InputError, match=message):
            crnet_jax.load(directory)
    weights_path.write_bytes(weights_path.read_bytes()[:-10])
    with pytest.raises(crnet_jax.InputError, match=r"model\.safetensors: damaged"):
        crnet_jax.load(directory)
    write_json_file(config_path, json.loads(config_path.read_text()) | {"format_version": 99})
    with pytest.raises(crnet_jax.InputError, match="upgrade"):
        crnet_jax.load(directory)
    with pytest.raises(crnet_jax.InputError, match="no such"):
        crnet_jax.load(tmp_path / "missing")


def test_library_does_not_import_input_pipeline_or_experiments(tmp_path):
    for name in ("input_pipeline", "experiments"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    result = run_python("-c", "import crnet_jax; crnet_jax.load", cwd=tmp_path)
    assert result.status == 0, result.stderr


def test_preprocess_normalizes_image_and_gates_cover_each_cfem(estimator):
    inputs = estimator.preprocess(np.full((256, 256, 3), 255, np.uint8))
    assert inputs.shape == (1, 128, 128, 3)
    white = (1 - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])
    np.testing.assert_allclose(inputs[0, 64, 64], white, rtol=1e-5)

    gates = jax.eval_shape(estimator.gates, inputs)
    assert len(gates) == 5  # one module with one coarse branch, then two modules with two
    assert gates["trunk/stage2_module0/branch1_block0"].shape == (1, 16, 16, 48)


def test_single_value_for_several_images_is_rejected(estimator, top_down_model, image_paths):
    with pytest.raises(crnet_jax.InputError, match="iterable of images, got the single path"):
        estimator.stream(image_paths[0])
    with pytest.raises(crnet_jax.InputError, match="one entry for each image, got 5"):
        crnet_jax.load(top_down_model)(image_paths[:2], boxes=5)
