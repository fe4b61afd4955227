"""Rewrites the paths of Flax variables as the keys of a PyTorch `state_dict`."""

import re
from collections.abc import Callable, Mapping

RewriteRules = Mapping[str, str | Callable[[re.Match[str]], str]]
"""Each regular expression with its replacement, applied in order."""

_LAYER_RULES: RewriteRules = {
    # A residual block names its convolutions and BN layers. Elsewhere, a Sequential numbers them.
    r"conv(\d)/(conv|bn)/": r"\2\1/",
    r"/conv/": ".0/",
    r"/bn/": ".1/",
    r"(kernel|scale)$": "weight",
    r"(mean|var)$": r"running_\1",
    r"/": ".",
}


def apply_rules(name: str, rules: RewriteRules) -> str:
    """Return `name` after each substitution of `rules`."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def convert_path(path: str, rules: RewriteRules) -> str:
    """Apply a module's own `rules` to `path`, then those of convolutions and BN layers."""
    return apply_rules(apply_rules(path, rules), _LAYER_RULES)
