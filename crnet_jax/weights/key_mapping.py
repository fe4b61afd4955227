"""Maps a model's variables to the tensors of PyTorch checkpoints.

The reference implementations, MMPose and timm give a backbone's layers the same names, with
different prefixes. The keys of the reference implementations are the canonical form.
"""

import re

from crnet_jax.backbones.torch_keys import RewriteRules, apply_rules
from crnet_jax.config import ModelConfig
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import split_variable_path

POSE_HEAD_PATTERN = re.compile(r"((final|deconv)_layers|(iia|gfd)_module)\.")
CLASSIFIER_PATTERN = re.compile(
    r"(incre_modules|downsamp_modules|classifier|fc)\.|(final_layer|head)\.\d"
    r"|(embeddings\.|decoder\.)?mask_token$|head\.weight$"  # DINOv2, MAE and timm's ViTs
    r"|stage\d\.\d+\.fuse_layers\.[1-9]"  # a classifier's last module fuses into every branch
)
MMPOSE_PATTERN = re.compile(r"(module\.)?backbone\.")
IGNORED_KEY_PATTERN = re.compile(r".*\.num_batches_tracked$|data_preprocessor\.(mean|std)$")

_NORMALIZATION_RULES: RewriteRules = {
    r"^((module|1|_orig_mod)\.)+": "",  # DataParallel, HigherHRNet's fp16 wrapper, torch.compile
    r"^backbone\.": "",
    # ViTPose in transformers.
    r"^head\.deconv(\d)\.": lambda match: f"deconv_layers.{3 * int(match[1]) - 3}.",
    r"^head\.batchnorm(\d)\.": lambda match: f"deconv_layers.{3 * int(match[1]) - 2}.",
    r"^head\.conv\.": "final_layer.",
    r"^(keypoint_)?head\.(?=final_|deconv_)": "",
    # CID: MMPose's names, and its authors', which MMPose also loads.
    r"^(head\.)?(iia(_module)?\.)?keypoint_(center|root)_conv\.": "iia_module.keypoint_root_conv.",
    r"^(head\.)?(gfd(_module)?\.)?(?=conv_down|heatmap_conv|\w+_att(entio)?n\.)": "gfd_module.",
    r"\.c_attn\.": ".channel_attention.",
    r"\.s_attn\.": ".spatial_attention.",
    r"\.fuse_attn\.": ".fuse_attention.",
    r"^final_layer\.(?=weight|bias)": "final_layers.0.",
}


def normalize_torch_key(key: str) -> str:
    """Return the canonical form of a checkpoint's `key`."""
    return apply_rules(key, _NORMALIZATION_RULES)


def to_torch_key(config: ModelConfig, path: str) -> str:
    """Return a variable's canonical key: `bn1.weight` for `params/trunk/stem/conv1/bn/scale`."""
    is_backbone, module_path = split_variable_path(path)
    owner = config.backbone if is_backbone else create_method(config)
    return owner.to_torch_key(module_path)


def get_torch_axes(config: ModelConfig, path: str, rank: int) -> tuple[int, ...]:
    """Return the axes of the variable at `path`, which has `rank` axes, in PyTorch's order.

    That is (out, in, *spatial) for a kernel, and (in, out, *spatial) for one that matches the
    `transposed_kernel_pattern` of its backbone or method.
    """
    if not path.endswith("/kernel"):
        return tuple(range(rank))
    is_backbone, module_path = split_variable_path(path)
    pattern = (config.backbone if is_backbone else create_method(config)).transposed_kernel_pattern
    *spatial, inputs, outputs = range(rank)
    if pattern and re.search(pattern, module_path):
        return inputs, outputs, *spatial
    return outputs, inputs, *spatial
