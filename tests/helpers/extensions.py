"""Access to the example plugin and to the code blocks of the docs."""

import re
import shutil

from tests.helpers.support import ROOT


def copy_example(directory):
    """Copy examples/custom_model into `directory`, and return the path of its recipe."""
    return shutil.copytree(ROOT / "examples" / "custom_model", directory / "custom") / "recipe.py"


def read_code_block(page, marker):
    """Return the one Python block of docs/`page` that contains `marker`."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = (block for block in blocks if marker in block)
    return block


def write_code_blocks(path, page, *markers):
    """Write the blocks of docs/`page` with these `markers` as one Python file."""
    path.write_text("\n".join(read_code_block(page, marker) for marker in markers))
    return path
