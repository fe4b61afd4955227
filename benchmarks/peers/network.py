"""HigherHRNet-W32 in PyTorch, with timm's HRNet as its backbone."""

from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from torch import nn

_WIDTH = 32
_CLASSIFIER_MODULES = ("incre_modules", "downsamp_modules", "final_layer", "classifier")


class HigherHRNet(nn.Module):
    """HigherHRNet-W32, whose `state_dict` has the keys that `crnet import` reads."""

    def __init__(self, keypoint_count: int) -> None:
        super().__init__()
        self.backbone = timm.create_model("hrnet_w32")
        for name in _CLASSIFIER_MODULES:
            delattr(self.backbone, name)
        last_module = self.backbone.stage4[-1]
        last_module.fuse_layers = last_module.fuse_layers[:1]  # the head reads the finest branch

        deconv = nn.ConvTranspose2d(_WIDTH + 2 * keypoint_count, _WIDTH, 4, 2, 1, bias=False)
        upsample = nn.Sequential(deconv, nn.BatchNorm2d(_WIDTH), nn.ReLU(inplace=True))
        blocks = [nn.Sequential(timm.models.resnet.BasicBlock(_WIDTH, _WIDTH)) for _ in range(4)]
        self.deconv_layers = nn.ModuleList([nn.Sequential(upsample, *blocks)])
        self.final_layers = nn.ModuleList(
            [nn.Conv2d(_WIDTH, 2 * keypoint_count, 1), nn.Conv2d(_WIDTH, keypoint_count, 1)]
        )

    def forward(self, images: Any) -> tuple[Any, Any]:
        """Run the network on `images` (N, 3, H, W).

        Returns:
            The heatmaps and tags (N, 2K, H/4, W/4), and the fine heatmaps (N, K, H/2, W/2).
        """
        backbone = self.backbone
        x = backbone.act1(backbone.bn1(backbone.conv1(images)))
        (features,) = backbone.stages(backbone.act2(backbone.bn2(backbone.conv2(x))))
        maps = self.final_layers[0](features)
        return maps, self.final_layers[1](self.deconv_layers[0](torch.cat([features, maps], 1)))


def save_random_weights(path: Path, keypoint_count: int) -> None:
    """Save a random `HigherHRNet`, with BN statistics that keep activations near unit variance."""
    torch.manual_seed(0)
    network = HigherHRNet(keypoint_count)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.uniform_(0.2, 0.6)
                module.momentum = 1
        network(torch.randn(4, 3, 128, 128))
    safetensors.torch.save_file(network.state_dict(), path)
