"""The `crnet` command, with one module for each subcommand."""

import sys


def train_main() -> None:
    """Run `crnet train` on the `RECIPE` of the file or module that Python is running."""
    from experiments.cli.main import main

    spec = sys.modules["__main__"].__spec__  # None for a file
    main(["train", spec.name if spec else sys.argv[0], *sys.argv[1:]])
