"""Transfers a model's weights to another network, whose added parts do not change the output."""

import re
from typing import NamedTuple

import numpy as np

from crnet_jax.backbones.base import BACKBONES, Backbone
from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError, check_input
from crnet_jax.io.model_io import Model
from crnet_jax.methods.base import create_method
from crnet_jax.models.interface import BACKBONE_SCOPE, Variables, split_variable_path
from crnet_jax.models.network import build_network
from crnet_jax.models.variables import (
    check_shapes,
    flatten_variables,
    initialize_variables,
    unflatten_variables,
)

BACKBONE_PART = "backbone"
_BACKBONE_PARAMS = f"params/{BACKBONE_SCOPE}/"

_FlatVariables = dict[str, np.ndarray]


class TransferResult(NamedTuple):
    """The target's variables, and the names of the parts by where their weights came from."""

    variables: Variables
    loaded: list[str]
    reinitialized: list[str]
    unused: list[str]
    """The source's parts that were not loaded."""


def transfer_weights(source: Model, target: ModelConfig, seed: int) -> TransferResult:
    """Load each compatible part of `source` whole, and initialize the other parts from `seed`.

    Raises:
        InputError: if the two backbones differ, apart from their `added_parts`.
    """
    _check_same_backbone(source.config.backbone, target.backbone)
    network, input_shape = build_network(target), target.preprocessing.input_shape
    source_parts = _group_by_part(source.variables, source.config)
    target_parts = _group_by_part(initialize_variables(network, seed, input_shape), target)
    check_shapes(
        source_parts.get(BACKBONE_PART, {}),
        _get_shapes(target_parts.get(BACKBONE_PART, {})),
        "the backbone of --init differs from the recipe's",
    )

    mismatched = {
        name
        for name, variables in target_parts.items()
        if _get_shapes(variables) != _get_shapes(source_parts.get(name, {}))
    }
    incompatible = (
        mismatched
        | target.backbone.find_incompatible_parts(source.config.backbone)
        | network.method.find_incompatible_parts(source.config, mismatched)
    )
    loaded = [name for name in target_parts if name not in incompatible]
    reinitialized = [name for name in target_parts if name in incompatible]
    unused = [name for name in source_parts if name not in loaded and not source.config.trunk_only]

    variables: _FlatVariables = {}
    for name in target_parts:
        variables |= source_parts[name] if name in loaded else target_parts[name]
    backbone_params = {
        path.removeprefix(_BACKBONE_PARAMS): value
        for path, value in variables.items()
        if path.startswith(_BACKBONE_PARAMS)
    }
    added_parts = [name for name in reinitialized if name in target.backbone.added_parts]
    backbone_params |= target.backbone.initialize_added_parts(backbone_params, added_parts)
    if source.config.preprocessing.channel_order != target.preprocessing.channel_order:
        backbone_params |= _reverse_input_channels(backbone_params, target.backbone)
    variables |= {_BACKBONE_PARAMS + path: value for path, value in backbone_params.items()}
    head_params = network.method.initialize_added_parts(loaded)
    variables |= {f"params/{path}": value for path, value in head_params.items()}
    return TransferResult(unflatten_variables(variables), loaded, reinitialized, unused)


def _check_same_backbone(source: Backbone, target: Backbone) -> None:
    source_settings, target_settings = (
        {"kind": BACKBONES.get_name(type(backbone)), **backbone.get_weight_signature()}
        for backbone in (source, target)
    )
    differences = [
        f"{name} is {value}, not {target_settings[name]}"
        for name, value in source_settings.items()
        if value != target_settings.get(name, value)
    ]
    check_input(
        not differences,
        f"the backbone of --init differs from the recipe's: {'; '.join(differences)}",
    )


def _group_by_part(variables: Variables, config: ModelConfig) -> dict[str, _FlatVariables]:
    """Assign each variable to the first part whose pattern matches its path."""
    backbone_patterns = {**config.backbone.added_parts, BACKBONE_PART: ""}
    head_patterns = create_method(config).head_parts
    parts: dict[str, _FlatVariables] = {
        name: {} for name in (BACKBONE_PART, *backbone_patterns, *head_patterns)
    }
    for path, value in flatten_variables(variables).items():
        is_backbone, module_path = split_variable_path(path)
        patterns = backbone_patterns if is_backbone else head_patterns
        name = next((name for name in patterns if re.search(patterns[name], module_path)), None)
        if name is None:
            raise InputError(f"the head_parts of the method {config.method} do not cover {path}")
        parts[name][path] = value
    return {name: part for name, part in parts.items() if part}


def _reverse_input_channels(params: _FlatVariables, backbone: Backbone) -> _FlatVariables:
    if backbone.input_kernel_pattern is None:
        raise InputError(
            f"--init has another channel order, and {type(backbone).__name__} defines no "
            "input_kernel_pattern to convert it"
        )
    return {
        path: kernel[:, :, ::-1].copy()
        for path, kernel in params.items()
        if re.search(backbone.input_kernel_pattern, path)
    }


def _get_shapes(variables: _FlatVariables) -> dict[str, tuple[int, ...]]:
    return {path: value.shape for path, value in variables.items()}
