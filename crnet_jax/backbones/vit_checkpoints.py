"""Converts the ViT tensors of transformers, timm, DINOv2 and ViTPose to one layout.

That layout has timm's keys. The position embedding is a (rows, columns, width) grid, and the class
and register tokens are (count, width).
"""

import math
import re
from collections.abc import Mapping

import numpy as np

from crnet_jax.backbones.position_embedding import create_bicubic_matrix
from crnet_jax.backbones.torch_keys import RewriteRules, apply_rules

_TIMM_KEY_RULES: RewriteRules = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^embeddings\.": "",
    r"^patch_embeddings\.projection\.": "patch_embed.proj.",
    r"^position_embeddings$": "pos_embed",
    r"^register_tokens$": "reg_token",
    r"^(layernorm|last_norm)\.": "norm.",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"\.attention\.attention\.(query|key|value)\.": lambda match: f".attn.{match[1][0]}_proj.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.attention\.": ".attn.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
}
# The layers of pretraining tasks, and ViTPose++'s heads for its other datasets.
_UNUSED_KEY_PATTERN = re.compile(
    r"mask_token$|(decoder|pooler|classifier|associate_keypoint_heads)[._]|head\.(weight|bias)$"
)
_EXPERT_KEY_PATTERN = re.compile(r"(?P<mlp>.*\.mlp)\.experts\.(?P<index>\d+)\.(?P<name>\w+)")


def adapt_vit_tensors(
    tensors: Mapping[str, np.ndarray],
    position_grid: tuple[int, int],
    has_class_token: bool,
    antialias: bool,
) -> dict[str, np.ndarray]:
    """Return `tensors` in the common layout. One that cannot be converted is left as it is.

    Args:
        tensors: a checkpoint's tensors, by key.
        position_grid: the rows and columns to resize the position embedding to.
        has_class_token: whether to keep the class token.
        antialias: whether that resizing is antialiased.
    """
    renamed = {apply_rules(key, _TIMM_KEY_RULES): tensor for key, tensor in tensors.items()}
    adapted = {key: value for key, value in renamed.items() if not _UNUSED_KEY_PATTERN.match(key)}
    adapted = merge_expert(adapted, 0)
    _fuse_attention_projections(adapted)
    for key in adapted.keys() & {"cls_token", "reg_token"}:
        adapted[key] = adapted[key].reshape(-1, *adapted[key].shape[-1:])
    if "pos_embed" in adapted and adapted["pos_embed"].ndim == 3:
        _adapt_position_embedding(adapted, position_grid, has_class_token, antialias)
    if not has_class_token:
        adapted.pop("cls_token", None)
    return adapted


def merge_expert(tensors: Mapping[str, np.ndarray], expert_index: int) -> dict[str, np.ndarray]:
    """Return ViTPose++'s `tensors` as those of a plain ViT, with one dataset's expert.

    In each MLP, `fc2` computes the first output channels and an expert the rest, from the same
    input, so the two concatenate to one layer.
    """
    merged = {key: value for key, value in tensors.items() if not _EXPERT_KEY_PATTERN.match(key)}
    for key, expert in tensors.items():
        match = _EXPERT_KEY_PATTERN.match(key)
        if match and int(match["index"]) == expert_index:
            _concatenate_into(merged, f"{match['mlp']}.fc2.{match['name']}", expert)
    return merged


def _concatenate_into(tensors: dict[str, np.ndarray], key: str, rows: np.ndarray) -> None:
    if key in tensors and rows.ndim and tensors[key].shape[1:] == rows.shape[1:]:
        tensors[key] = np.concatenate([tensors[key], rows])


def _fuse_attention_projections(tensors: dict[str, np.ndarray]) -> None:
    for query_key in [key for key in tensors if ".attn.q_proj." in key]:
        keys = [query_key.replace("q_proj", name) for name in ("q_proj", "k_proj", "v_proj")]
        if all(key in tensors and tensors[key].shape == tensors[query_key].shape for key in keys):
            fused = np.concatenate([tensors.pop(key) for key in keys])
            tensors[query_key.replace("q_proj", "qkv")] = fused


def _adapt_position_embedding(
    tensors: dict[str, np.ndarray],
    position_grid: tuple[int, int],
    has_class_token: bool,
    antialias: bool,
) -> None:
    """Convert the table (1, T, width) to `position_grid`, from that grid or a square one."""
    table = tensors["pos_embed"][0].astype(np.float32)
    side = math.isqrt(len(table))
    for rows, columns in (position_grid, (side, side)):
        if len(table) - rows * columns in (0, 1):
            break
    else:
        return
    grid = table[-rows * columns :].reshape(rows, columns, -1)
    if len(table) > rows * columns:
        # The first row is the class token's position. ViTPose adds it to every patch instead.
        if has_class_token and tensors.get("cls_token", table).shape == table[:1].shape:
            tensors["cls_token"] = tensors["cls_token"] + table[0]
        else:
            grid = grid + table[0]
    if (rows, columns) != position_grid:
        row_matrix = create_bicubic_matrix(rows, position_grid[0], antialias)
        column_matrix = create_bicubic_matrix(columns, position_grid[1], antialias)
        grid = np.einsum("yh,xw,hwc->yxc", row_matrix, column_matrix, grid, optimize=True)
    tensors["pos_embed"] = grid
