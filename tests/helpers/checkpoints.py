"""Small PyTorch checkpoints, in the layouts that other tools save.

The keys and shapes follow the module definitions of the networks' authors, and use nothing of the
key mapping under test. At full size, test_key_mapping.py compares them with the real checkpoints.
"""

import os
import re
from collections import OrderedDict

import numpy as np
import pytest

from crnet_jax.backbones.hrnet import HRNetConfig
from crnet_jax.backbones.resnet import ResNetConfig
from crnet_jax.methods.heatmap_config import HeatmapHeadConfig
from tests.helpers.support import TINY_BACKBONE

# The configs that the checkpoints of this module fit.
TINY_HRNET = TINY_BACKBONE.without_added_parts()
TINY_CID_HRNET = HRNetConfig(4, 64, (1, 1, 1), 1, pyramid_stem=False, cfem=False, all_branches=True)
TINY_RESNET = ResNetConfig("bottleneck", depths=(1, 1, 1, 1), width=4)
HIGHER_HEAD = HeatmapHeadConfig(refined=False, refined_blocks=1, higher=True)


def _get_conv_bn_shapes(conv_name, bn_name, input_channels, output_channels, kernel_size):
    kernel_shape = output_channels, input_channels, kernel_size, kernel_size
    return {f"{conv_name}.weight": kernel_shape} | _get_bn_shapes(bn_name, output_channels)


def _get_bn_shapes(name, channels):
    fields = "weight", "bias", "running_mean", "running_var"
    shapes = {f"{name}.{field}": (channels,) for field in fields}
    return shapes | {f"{name}.num_batches_tracked": ()}


def _get_sequential_shapes(name, input_channels, output_channels, kernel_size):
    """Return the shapes of `nn.Sequential(nn.Conv2d(...), nn.BatchNorm2d(...))`."""
    return _get_conv_bn_shapes(
        f"{name}.0", f"{name}.1", input_channels, output_channels, kernel_size
    )


def _get_output_layer_shapes(name, input_channels, output_channels):
    return {
        f"{name}.weight": (output_channels, input_channels, 1, 1),
        f"{name}.bias": (output_channels,),
    }


def _get_basic_block_shapes(name, channels):
    shapes = _get_conv_bn_shapes(f"{name}.conv1", f"{name}.bn1", channels, channels, 3)
    return shapes | _get_conv_bn_shapes(f"{name}.conv2", f"{name}.bn2", channels, channels, 3)


def _get_bottleneck_layer_shapes(name, input_channels, planes, block_count):
    shapes = _get_sequential_shapes(f"{name}.0.downsample", input_channels, 4 * planes, 1)
    for index in range(block_count):
        block = f"{name}.{index}"
        shapes |= _get_conv_bn_shapes(f"{block}.conv1", f"{block}.bn1", input_channels, planes, 1)
        shapes |= _get_conv_bn_shapes(f"{block}.conv2", f"{block}.bn2", planes, planes, 3)
        shapes |= _get_conv_bn_shapes(f"{block}.conv3", f"{block}.bn3", planes, 4 * planes, 1)
        input_channels = 4 * planes
    return shapes


def _get_fuse_layer_shapes(name, widths, target):
    shapes = {}
    for source, width in enumerate(widths):
        if source > target:
            shapes |= _get_sequential_shapes(f"{name}.{source}", width, widths[target], 1)
        for step in range(target - source):
            output_channels = widths[target] if step == target - source - 1 else width
            shapes |= _get_sequential_shapes(f"{name}.{source}.{step}", width, output_channels, 3)
    return shapes


def _get_hrnet_module_shapes(name, widths, block_count, output_count):
    shapes = {}
    for branch, width in enumerate(widths):
        for index in range(block_count):
            shapes |= _get_basic_block_shapes(f"{name}.branches.{branch}.{index}", width)
    for target in range(output_count):
        shapes |= _get_fuse_layer_shapes(f"{name}.fuse_layers.{target}", widths, target)
    return shapes


def get_hrnet_backbone_shapes(config):
    """Return the shapes of a pose HRNet without its head, for the sizes in an `HRNetConfig`."""
    stem_width = config.stem_width
    shapes = _get_conv_bn_shapes("conv1", "bn1", 3, stem_width, 3)
    shapes |= _get_conv_bn_shapes("conv2", "bn2", stem_width, stem_width, 3)
    shapes |= _get_bottleneck_layer_shapes("layer1", stem_width, stem_width, config.blocks)
    shapes |= _get_sequential_shapes("transition1.0", 4 * stem_width, config.width, 3)
    input_channels, widths = 4 * stem_width, [config.width]
    for level, module_count in enumerate(config.stage_modules, start=1):
        widths.append(2 * widths[-1])
        transition = f"transition{level}.{level}.0"
        shapes |= _get_sequential_shapes(transition, input_channels, widths[-1], 3)
        for index in range(module_count):
            is_last = level == len(config.stage_modules) and index == module_count - 1
            output_count = 1 if is_last and not config.all_branches else len(widths)
            shapes |= _get_hrnet_module_shapes(
                f"stage{level + 1}.{index}", widths, config.blocks, output_count
            )
        input_channels = widths[-1]
    return shapes


def get_bottom_up_hrnet_shapes(config=TINY_HRNET, keypoint_count=17):
    shapes = get_hrnet_backbone_shapes(config)
    return shapes | _get_output_layer_shapes("final_layers.0", config.width, 2 * keypoint_count)


def get_higherhrnet_shapes(config=TINY_HRNET, keypoint_count=17):
    width = config.width
    shapes = get_bottom_up_hrnet_shapes(config, keypoint_count)
    shapes["deconv_layers.0.0.0.weight"] = width + 2 * keypoint_count, width, 4, 4
    shapes |= _get_bn_shapes("deconv_layers.0.0.1", width)
    for index in range(config.blocks):
        shapes |= _get_basic_block_shapes(f"deconv_layers.0.{index + 1}.0", width)
    return shapes | _get_output_layer_shapes("final_layers.1", width, keypoint_count)


def get_top_down_hrnet_shapes(config=TINY_HRNET, keypoint_count=17):
    shapes = get_hrnet_backbone_shapes(config)
    return shapes | _get_output_layer_shapes("final_layer", config.width, keypoint_count)


def create_cid_state_dict(config=TINY_CID_HRNET, width=8, keypoint_count=17):
    """Return the weights of CID with MMPose's keys."""
    channels = config.width * (2 ** (len(config.stage_modules) + 1) - 1)
    head = _get_output_layer_shapes("iia_module.keypoint_root_conv", channels, keypoint_count + 1)
    head |= _get_output_layer_shapes("gfd_module.conv_down", channels, width)
    for name in ("channel", "spatial"):
        head[f"gfd_module.{name}_attention.atn.weight"] = width, channels
        head[f"gfd_module.{name}_attention.atn.bias"] = (width,)
    head["gfd_module.spatial_attention.conv.weight"] = 1, 3, 5, 5
    head["gfd_module.spatial_attention.conv.bias"] = (1,)
    head |= _get_output_layer_shapes("gfd_module.fuse_attention", 2 * width, width)
    head |= _get_output_layer_shapes("gfd_module.heatmap_conv", width, keypoint_count)
    backbone = get_hrnet_backbone_shapes(config)
    return create_state_dict(
        add_key_prefixes(backbone, "backbone.") | add_key_prefixes(head, "head.")
    )


def get_simple_baseline_shapes(config=TINY_RESNET, head_width=8, keypoint_count=17):
    shapes = _get_conv_bn_shapes("conv1", "bn1", 3, config.width, 7)
    channels = config.width
    for stage, block_count in enumerate(config.depths):
        planes = config.width * 2**stage
        shapes |= _get_bottleneck_layer_shapes(f"layer{stage + 1}", channels, planes, block_count)
        channels = 4 * planes
    for index in (0, 3, 6):  # each transposed convolution is followed by a BN and a ReLU
        shapes[f"deconv_layers.{index}.weight"] = channels, head_width, 4, 4
        shapes |= _get_bn_shapes(f"deconv_layers.{index + 1}", head_width)
        channels = head_width
    return shapes | _get_output_layer_shapes("final_layer", head_width, keypoint_count)


def create_state_dict(shapes):
    """Return seeded random arrays of `shapes`, which keep activations near unit variance."""
    rng = np.random.default_rng(0)
    state_dict = {}
    for key, shape in shapes.items():
        if key.endswith("num_batches_tracked"):
            state_dict[key] = np.array(7)
            continue
        if len(shape) > 1:
            values = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        elif key.endswith(("weight", "running_var")):
            values = rng.uniform(0.5, 1, shape)
        else:
            values = rng.uniform(0, 0.1, shape)
        state_dict[key] = values.astype(np.float32)
    return state_dict


def create_higherhrnet_state_dict(keypoint_count=17):
    return create_state_dict(get_higherhrnet_shapes(keypoint_count=keypoint_count))


def create_classifier_state_dict(
    head_keys=("final_layer.0.weight", "incre_modules.0.0.conv1.weight"),
):
    """Return an HRNet backbone, with placeholders for the layers that only a classifier has."""
    keys = *head_keys, "classifier.weight", "stage2.0.fuse_layers.1.0.0.0.weight"
    return create_state_dict(get_hrnet_backbone_shapes(TINY_HRNET) | dict.fromkeys(keys, (2, 2)))


def add_key_prefixes(state_dict, prefix, head_prefix=None):
    """Prepend `prefix` to each key, or `head_prefix` if it is given and the key is the head's."""
    return {
        (head_prefix if head_prefix and re.match("final_|deconv_", key) else prefix) + key: value
        for key, value in state_dict.items()
    }


def save_pth(path, state_dict, wrap=lambda state_dict: state_dict, legacy=False):
    """Save `wrap(state_dict)`. `legacy` is the format before PyTorch 1.6, which MMPose uses."""
    torch = pytest.importorskip("torch")
    tensors = OrderedDict((key, torch.from_numpy(value)) for key, value in state_dict.items())
    torch.save(wrap(tensors), path, _use_new_zipfile_serialization=not legacy)
    return path


def create_mmpose_wrapper(config="image_size=512", **metadata):
    """Return a `wrap` for `save_pth` that adds MMPose's metadata."""
    meta = {"epoch": 300, "config": config, **metadata}
    return lambda state_dict: {"meta": meta, "state_dict": state_dict}


class MakedirsPayload:
    """Creates `directory` if it is unpickled without restrictions."""

    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        return os.makedirs, (str(self.directory),)
