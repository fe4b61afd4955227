"""Converts a `ModelConfig` to and from the content of a model directory's config.json."""

from dataclasses import asdict, dataclass
from typing import Any

from crnet_jax.backbones.base import BACKBONES
from crnet_jax.config import ModelConfig
from crnet_jax.errors import InputError
from crnet_jax.io.files import AnyPath, convert_json
from crnet_jax.methods.base import METHODS

# Files from releases up to 0.6 have no `method`, and those of version 1 no `system` or `trunk`.
_METHODS_BY_SYSTEM = {"bottom-up": "associative_embedding", "top-down": "topdown_heatmap"}


@dataclass(frozen=True)
class _Header:
    """The keys that determine the types of the others. Class names are only for error messages."""

    network: dict[str, Any]
    system: str = "bottom-up"
    method: str | None = None
    method_class: str | None = None
    trunk: str = "hrnet"
    trunk_class: str | None = None


def encode_config(config: ModelConfig) -> dict[str, Any]:
    """Return `config` as nested built-in types."""
    content = asdict(config)
    header = _Header(
        network=content.pop("backbone") | content.pop("head"),
        system=config.system,
        method=config.method,
        method_class=METHODS.get_class(config.method).__qualname__,
        trunk=BACKBONES.get_name(type(config.backbone)),
        trunk_class=type(config.backbone).__qualname__,
    )
    return asdict(header) | content


def decode_config(content: dict[str, Any], source: AnyPath | str) -> ModelConfig:
    """Return the config that `encode_config`, of this release or an earlier one, gave as `content`.

    It imports nothing that `content` names.

    Raises:
        InputError: naming `source`, for an invalid value or an unregistered backbone or method.
    """
    header = convert_json(content, _Header, source)
    method = header.method or _METHODS_BY_SYSTEM.get(header.system, header.system)
    try:
        backbone_class = BACKBONES.get_class(header.trunk, header.trunk_class)
        config_class = METHODS.get_class(method, header.method_class).config_class
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    # The backbone and the head each read their own keys of `network`.
    backbone = convert_json(header.network, backbone_class, source)
    fields = {"method": method, "backbone": backbone, "head": header.network}
    return convert_json(content | fields, config_class, source)
