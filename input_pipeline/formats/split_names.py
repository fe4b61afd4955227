"""Split names, and their spellings in file names, directory names and YAML keys."""

import re

WHOLE_SPLIT = "whole"
"""The only split of an undivided dataset. It is read for any requested split name."""
HELD_OUT_SPLIT = "held-out"
"""The fraction of the training split that is held out for validation."""

SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "trainval": "trainval",
}
"""Maps each lowercase spelling to its canonical split name."""


def find_split_name(text: str) -> str | None:
    """Return the last split that `text` names, such as `val` for `annot/Valid2017.json`."""
    words = reversed(re.findall("[a-z]+", text.lower()))
    return next((SPLIT_ALIASES[word] for word in words if word in SPLIT_ALIASES), None)
