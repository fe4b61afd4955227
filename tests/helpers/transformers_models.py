"""Small models of transformers with random weights, saved as a Hugging Face repository has them."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TINY_VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def randomize_weights(model, seed=0):
    """Give every tensor a distinct value, also those that start as 0 or 1."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.ndim > 1 and name.endswith("weight"):
            tensor.copy_(noise * tensor[0].numel() ** -0.5)
        elif name.endswith(("weight", "running_var", "lambda1")):
            tensor.copy_(1 + 0.2 * noise.clamp(-2, 2))
        else:
            tensor.copy_(0.2 * noise)
    return model.eval()


def save_vitpose(directory, simple_decoder=False, label_count=17, **backbone_settings):
    """Return a random ViTPose, and write it to `directory` with its processor's config."""
    backbone = transformers.VitPoseBackboneConfig(**TINY_VIT | backbone_settings)
    config = transformers.VitPoseConfig(
        backbone_config=backbone, use_simple_decoder=simple_decoder, num_labels=label_count
    )
    model = randomize_weights(transformers.VitPoseForPoseEstimation(config))
    model.save_pretrained(directory)
    transformers.VitPoseImageProcessor().save_pretrained(directory)
    return model


def run_model(model, images, **arguments):
    """Return the outputs of `model` for NumPy `images` (N, H, W, 3)."""
    with torch.inference_mode():
        return model(torch.tensor(images).permute(0, 3, 1, 2), **arguments)
