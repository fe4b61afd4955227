"""Saves timm's hrnet_w32 with random weights, an input and its stride-4 features.

Usage: python -m tests.helpers.timm_case OUTPUT_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file


def save_case(output_directory):
    torch.manual_seed(0)
    model = timm.create_model("hrnet_w32")
    features = []
    model.stage4.register_forward_hook(lambda _module, _input, output: features.append(output[0]))
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.4, 1)
                module.bias.uniform_(-0.1, 0.1)
                module.momentum = 1
        # This sets BN statistics that keep the activations near unit variance.
        model.train()(torch.randn(4, 3, 64, 96))
        images = torch.randn(1, 3, 64, 96)
        model.eval()(images)
    save_file(model.state_dict(), output_directory / "model.safetensors")
    np.savez(
        output_directory / "case.npz",
        input=images.permute(0, 2, 3, 1),
        output=features[-1].permute(0, 2, 3, 1),
    )


if __name__ == "__main__":
    save_case(Path(sys.argv[1]))
