"""The `crnet` command: runs a subcommand, and prints its report or its error."""

import importlib
import json
import os
import sys
import threading
from collections.abc import Sequence
from typing import NoReturn

from crnet_jax.errors import InputError, escape_line, escape_lines

COMMANDS = {
    "demo": "generate a synthetic dataset, train on it, evaluate and draw predictions",
    "train": "train a recipe, or resume its run",
    "eval": "predict on a dataset and score the predictions",
    "predict": "predict poses in images, videos and directories",
    "score": "score any tool's predictions",
    "info": "print the size and cost of a recipe or a model",
    "import": "convert a PyTorch checkpoint into a model",
    "ablate": "run one of the papers' ablations",
    "export": "write a model as StableHLO or ONNX, from image to poses",
    "data check": "validate and summarize a dataset",
    "data show": "draw augmented samples with their targets",
    "data prepare": "write a dataset as TFDS shards, for disk or gs://",
}
"""Each has a module in this package, which defines the dataclass `Arguments` and `run`."""

_FAILURE_STATUS = 1
_USAGE_STATUS = 2
_INTERRUPTED_STATUS = 130
_EXIT_TIMEOUT_SECONDS = 30


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and exit with its status."""
    status = run(list(sys.argv[1:] if arguments is None else arguments))
    sys.stdout.flush()
    if status:
        # Interpreter shutdown joins the loader workers, and deadlocks if one died holding a lock.
        exit_timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [status])
        exit_timer.daemon = True
        exit_timer.start()
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run the command line `arguments`, which excludes the program name.

    Returns:
        The exit status: 0 for success, 1 for invalid input or a failed check, 2 for a usage error,
        and 130 for an interrupt.
    """
    word_count = 2 if arguments[:1] == ["data"] else 1
    name = " ".join(arguments[:word_count])
    if name not in COMMANDS:
        return _print_usage(name)

    from experiments.cli.parsing import parse_command  # imports tyro, which the usage does not need

    command = importlib.import_module(f"experiments.cli.{name.replace(' ', '_')}")
    try:
        args = parse_command(command.Arguments, arguments[word_count:], f"crnet {name}")
        report = command.run(args)
    except (InputError, OSError) as error:
        print(f"crnet {name}: error: {_escape_error(error, arguments)}", file=sys.stderr)
        return _FAILURE_STATUS
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except SystemExit as exit_request:  # tyro has printed the help or a usage error
        if not isinstance(exit_request.code, int):
            raise
        return exit_request.code
    if report is None:  # only the primary process prints the report
        return 0
    print(json.dumps(report.fields) if args.json else escape_lines(report.text))
    return _FAILURE_STATUS if report.failed else 0


def _escape_error(error: Exception, arguments: list[str]) -> str:
    """Escape control characters. A newline is kept, unless it is part of an argument."""
    message = str(error)
    for argument in arguments:
        message = message.replace(argument, escape_line(argument))
    return escape_lines(message)


def _print_usage(command_name: str) -> int:
    """List the commands for `command_name`, which is not one, and return the exit status."""
    rows = "".join(f"\n  {name:<14}{summary}" for name, summary in COMMANDS.items())
    usage = f"usage: crnet COMMAND [--help]\n\nMulti-person pose estimation in JAX.\n{rows}"
    if command_name.endswith(("-h", "--help")):
        print(usage)
        return 0
    if command_name:
        usage += f"\n\ncrnet: error: no command '{escape_line(command_name)}'"
    print(usage, file=sys.stderr)
    return _USAGE_STATUS
