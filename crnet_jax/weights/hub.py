"""Downloads files from the Hugging Face Hub, into its cache."""

import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from crnet_jax.errors import InputError
from crnet_jax.io.files import AnyPath, read_json

_MAX_CAUSE_LENGTH = 400
# A local copy of one repository of these owners must not hide their others.
_KNOWN_OWNERS = ("facebook", "timm", "usyd-community")


class DownloadError(InputError):
    """A file is not in the Hugging Face cache, and cannot be downloaded."""


def is_hub_name(name: str) -> bool:
    """Return whether `name` is `owner/name`. If `runs` exists, `runs/typo` is a path instead."""
    match = re.fullmatch(r"(?P<owner>\w[\w.-]*)/\w[\w.-]*", name)
    if match is None or Path(name).exists():
        return False
    return match["owner"] in _KNOWN_OWNERS or not Path(match["owner"]).exists()


def download_files(
    repository: str,
    file_names: Sequence[str],
    revision: str | None = None,
    optional_names: Collection[str] = (),
) -> Path:
    """Download the files that are not cached, and return the directory that has them.

    Args:
        repository: `owner/name`.
        file_names: files at the top level of the repository.
        revision: a commit. The default is the head of the main branch.
        optional_names: other files, which are downloaded if they are available.

    Raises:
        DownloadError: if one of `file_names` is not available.
    """
    import huggingface_hub
    from huggingface_hub.errors import EntryNotFoundError

    commit = revision
    try:
        for name in file_names:
            directory = Path(huggingface_hub.hf_hub_download(repository, name, revision=commit))
            commit = directory.parent.name  # all files come from one snapshot
        for name in optional_names:
            try:
                huggingface_hub.hf_hub_download(repository, name, revision=commit)
            except EntryNotFoundError:
                continue
    except Exception as error:  # the errors of the hub and its HTTP client share no base class
        cause = " ".join(str(error.__cause__ or error).split())[:_MAX_CAUSE_LENGTH]
        raise DownloadError(
            f"{repository} is not a local path, and could not be downloaded from Hugging Face: "
            f"{cause}\n{_describe_alternatives(repository, revision)}"
        ) from error
    return directory.parent


def read_hub_json(path: AnyPath) -> dict[str, Any]:
    """Return the object in a repository's JSON file. Raises `InputError` if it is invalid."""
    return read_json(path, dict)


def _describe_alternatives(repository: str, revision: str | None) -> str:
    command = ["hf", "download", repository, "--include", "*.json", "--include", "*.safetensors"]
    if revision:
        command += ["--revision", revision]
    return (
        "To use a mirror, set HF_ENDPOINT to its URL. To install a local copy, run this on a "
        f"machine with network access, and copy {repository} to the working directory:\n"
        f"  {shlex.join([*command, '--local-dir', repository])}"
    )
