"""Tiny DETR checkpoints with random weights, and their detections in transformers."""

import jax
import numpy as np

from crnet_jax.detection.detr import apply_detr
from crnet_jax.detection.detr_config import parse_detr_config
from crnet_jax.detection.detr_module import DetrTransformer
from crnet_jax.detection.detr_weights import read_detr_weights
from crnet_jax.detection.transformers_backend import TransformersBackend
from crnet_jax.weights.hub import read_hub_json
from tests.helpers.transformers_models import randomize_weights, run_model, torch, transformers

CLASS_NAMES = {0: "Person", 1: "dog", 2: "cat"}
# The 3x3 convolution of the last block has the 128 channels that select Winograd's algorithm.
TINY_RESNET = {
    "model_type": "resnet",
    "embedding_size": 16,
    "hidden_sizes": [64, 128, 256, 512],
    "depths": [1, 1, 1, 2],
    "out_features": ["stage4"],
}
TIMM_RESNET = {"model_type": "timm_backbone", "backbone": "resnet18", "out_indices": [1, 2, 3, 4]}
_TINY_DETR = {
    "backbone_config": TINY_RESNET,
    "d_model": 32,
    "num_queries": 6,
    "encoder_layers": 1,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 24,
    "decoder_layers": 2,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 40,
    "id2label": CLASS_NAMES,
}

_apply_detr = jax.jit(apply_detr, static_argnums=0)


def save_detr(directory, save_original_format=True, mixed_class_image=None, **settings):
    """Return a random DETR, and write it to `directory` with its processor's config.

    With `save_original_format`, the keys are those of transformers 4. Every query detects a person,
    unless there is a `mixed_class_image`, in which the queries then detect different classes.
    """
    config = transformers.DetrConfig.from_dict(_TINY_DETR | settings)
    model = randomize_weights(transformers.DetrForObjectDetection(config))
    state = model.state_dict()
    state["model.query_position_embeddings.weight"].mul_(32)  # so that the queries differ
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 160})
    class_bias = state["class_labels_classifier.bias"]
    if mixed_class_image is None:
        class_bias[0] += 4
    else:
        with torch.no_grad():
            logits = model(**processor(mixed_class_image, return_tensors="pt")).logits[0]
        class_bias -= logits.mean(0)
    model.save_pretrained(directory, save_original_format=save_original_format)
    processor.save_pretrained(directory)
    return model


def detect_with_transformers(directory, image, label):
    """Return the boxes (N, 5) of the class `label`, clipped to `image`, computed in PyTorch."""
    backend = TransformersBackend(str(directory))
    boxes, scores, class_indices = backend.create_request(image).postprocess([])
    has_label = [CLASS_NAMES[index].lower() == label.lower() for index in class_indices]
    return np.column_stack([boxes.clip(0, image.shape[1::-1] * 2), scores])[has_label]


def assert_detr_matches_transformers(directory, dtype=np.float32, tolerance=1e-4, **settings):
    """Compare a padded batch in JAX with each of its images, unpadded, in transformers."""
    model = save_detr(directory, **settings)
    config = parse_detr_config(read_hub_json(directory / "config.json"))
    weights = read_detr_weights(directory / "model.safetensors", config, dtype)
    # No padding, less than one cell of it, and whole cells of it. The odd sizes test the rounding.
    content_sizes = np.array([(96, 160), (90, 133), (33, 70)])
    # The padding is noise too, which must have no effect.
    images = np.random.default_rng(0).standard_normal((3, 96, 160, 3), np.float32)
    logits, boxes = _apply_detr(DetrTransformer(config, dtype), weights, images, content_sizes)
    assert logits.dtype == boxes.dtype == np.float32
    for index, (height, width) in enumerate(content_sizes):
        expected = run_model(model, images[None, index, :height, :width])
        np.testing.assert_allclose(logits[index], expected.logits[0], atol=tolerance)
        np.testing.assert_allclose(boxes[index], expected.pred_boxes[0], atol=tolerance)


def generate_image(height, width):
    """Return RGB uint8 noise, whose seed is its shape."""
    return np.random.default_rng([height, width]).integers(0, 256, (height, width, 3), np.uint8)
