"""DETR's network, weights and preprocessing, against transformers with random weights."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.detection.detr_config import UnsupportedCheckpointError, parse_detr_config
from crnet_jax.detection.detr_preprocessing import EdgeResize, parse_detr_preprocessing
from crnet_jax.models.interface import normalize_images
from tests.helpers.detr_models import (
    TIMM_RESNET,
    TINY_RESNET,
    assert_detr_matches_transformers,
    generate_image,
)
from tests.helpers.transformers_models import transformers

BASIC_RESNET = TINY_RESNET | {"layer_type": "basic", "hidden_sizes": [16, 32, 64, 128]}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"save_original_format": False},
        {"backbone_config": BASIC_RESNET, "auxiliary_loss": True},
    ],
    ids=["transformers_4_keys", "transformers_5_keys", "basic_blocks_and_auxiliary_loss"],
)
def test_outputs_match_transformers_with_and_without_padding(tmp_path, settings):
    assert_detr_matches_transformers(tmp_path, **settings)


def test_transformers_4_config_selects_the_timm_backbone():
    arguments = {"in_chans": 3, "out_indices": [1, 2, 3, 4]}
    content = {"model_type": "detr", "backbone": "resnet101", "backbone_kwargs": arguments}
    assert parse_detr_config(content).backbone == ResNetConfig(depths=(3, 4, 23, 3))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "rt_detr"}, "model_type is 'rt_detr'"),
        ({"architectures": ["DetrForSegmentation"]}, "DetrForSegmentation"),
        ({"dilation": True}, "dilation"),
        ({"position_embedding_type": "learned"}, "'learned'.*position_embedding_type"),
        ({"activation_function": "gelu"}, "'gelu'.*activation_function"),
        ({"decoder_attention_heads": 7}, "d_model=256 .* 7 attention heads"),
        ({"backbone": "resnet50d"}, "'resnet50d'"),
        ({"backbone_kwargs": {"stem_type": "deep"}}, "stem_type"),
        ({"use_timm_backbone": False}, "no backbone_config"),
        ({"backbone_config": {"model_type": "convnext"}}, "convnext"),
        ({"backbone_config": TIMM_RESNET | {"output_stride": 16}}, "16.*output_stride"),
        ({"backbone_config": TIMM_RESNET | {"out_indices": [3]}}, r"out_indices=\[3\]"),
        ({"backbone_config": TINY_RESNET | {"embedding_size": 8}}, "hidden_sizes"),
        ({"backbone_config": TINY_RESNET | {"downsample_in_bottleneck": True}}, "in_bottleneck"),
    ],
)
def test_other_architectures_are_unsupported(settings, reason):
    with pytest.raises(UnsupportedCheckpointError, match=reason):
        parse_detr_config({"model_type": "detr"} | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"size": {"shortest_edge": 96, "longest_edge": 160}},
        {"size": 80, "max_size": 120, "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.6, 0.7]},
        {"size": {"max_height": 70, "max_width": 100}, "do_normalize": False},
        {"size": {"height": 70, "width": 100}, "resample": 3},
    ],
)
@pytest.mark.parametrize("shape", [(50, 71), (333, 250), (41, 200)])
def test_preprocessing_matches_the_image_processor(settings, shape):
    image = generate_image(*shape)
    processor = transformers.DetrImageProcessor(**settings)
    (expected,) = processor(images=Image.fromarray(image), return_tensors="np")["pixel_values"]
    preprocessing = parse_detr_preprocessing(settings)
    pixels, content_size = preprocessing.create_input(image)
    _, height, width = expected.shape
    assert content_size.tolist() == [height, width]
    assert pixels.shape[0] % 32 == pixels.shape[1] % 32 == 0
    actual = np.asarray(normalize_images(pixels, preprocessing.normalization))[:height, :width]
    # Pillow and torchvision round to uint8 differently.
    level_errors = (actual - expected.transpose(1, 2, 0)) * preprocessing.normalization.std * 255
    assert np.abs(level_errors).max() < 2.5
    assert np.abs(level_errors).mean() < 0.05


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"do_resize": False}, "do_resize=False"),
        ({"rescale_factor": 1}, "rescale_factor=1"),
        ({"resample": 0}, "resample"),
        ({"pad_size": {"height": 800, "width": 800}}, "pad_size"),
        ({"size": {"shortest_edge": 800}}, "longest_edge"),
        ({"image_processor_type": "YolosImageProcessor"}, "Yolos"),
    ],
)
def test_other_preprocessing_is_unsupported(settings, reason):
    with pytest.raises(UnsupportedCheckpointError, match=reason):
        parse_detr_preprocessing(settings)


@given(st.integers(1, 5000), st.floats(1, 8), st.booleans())
@example(167, 8, False)  # the short side already has its target length, so the long one is 1336
def test_default_size_has_seven_padded_shapes(short_side, aspect_ratio, is_portrait):
    order = -1 if is_portrait else 1
    shape = (short_side, int(short_side * aspect_ratio))[::order]
    resize = EdgeResize(800, 1333)
    content_shape = resize.compute_content_shape(shape)
    assert content_shape == transformers.image_transforms.get_size_with_aspect_ratio(
        shape, 800, 1333
    )
    padded_shape = resize.compute_padded_shape(content_shape)
    assert padded_shape[::order] in [(800, 800), (800, 1088), (800, 1216), (800, 1344)]
    assert np.all(np.array(padded_shape) >= content_shape)
