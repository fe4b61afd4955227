"""The exceptions that commands report without a traceback, and helpers to format messages."""

import re

# C0 and C1 controls, line separators, bidirectional overrides, and undecodable bytes of file names.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# The characters that `summarize_error` keeps of a long line. The cause is usually at the end.
_SUMMARY_PREFIX_LENGTH = 100
_SUMMARY_SUFFIX_LENGTH = 200


class InputError(ValueError):
    """An invalid input or setting. Commands print the message without a traceback."""


class TrainingInterrupted(KeyboardInterrupt):
    """Training stopped on request, after saving a checkpoint of the current step."""


def check_input(condition: object, message: str) -> None:
    """Raise `InputError(message)` if `condition` is falsy."""
    if not condition:
        raise InputError(message)


def escape_line(text: object) -> str:
    """Return `text` with control characters, newlines included, as Python escape sequences.

    File and keypoint names are user input, and must not be interpreted by a terminal.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_lines(text: object) -> str:
    """Apply `escape_line` to each line of a multi-line message."""
    return "\n".join(map(escape_line, str(text).split("\n")))


def summarize_error(error: BaseException) -> str:
    """Return the first line of a library's error message, shortened to about 300 characters.

    This drops the stack traces, source locations and specs that XLA and TensorStore append.
    """
    lines = str(error).splitlines()
    first_line = lines[0] if lines else repr(error)
    summary = re.split(r" \[(?:source locations|tensorstore_spec)", first_line)[0]
    if len(summary) <= _SUMMARY_PREFIX_LENGTH + _SUMMARY_SUFFIX_LENGTH:
        return summary
    return f"{summary[:_SUMMARY_PREFIX_LENGTH]} ... {summary[-_SUMMARY_SUFFIX_LENGTH:]}"
