"""Reads both file formats of `torch.save`, without PyTorch and without executing code.

Since PyTorch 1.6, a file is a zip archive with the pickle `data.pkl` and one entry for each
storage. A legacy file, as MMPose publishes, has five pickles, of which the fourth is the content
and the fifth lists the storage keys. The element count and the bytes of each storage follow them.
"""

import io
import math
import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import ml_dtypes
import numpy as np

MAX_CHECKPOINT_BYTES = 8 * 2**30  # ViTPose-H has 3.4 GiB

_ZIP_SIGNATURE = b"PK\x03\x04"
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_PICKLE_COUNT = 5
_ELEMENT_COUNT_BYTES = 8
_STORAGE_DTYPES: dict[str, np.dtype] = {
    "torch.DoubleStorage": np.dtype("<f8"),
    "torch.FloatStorage": np.dtype("<f4"),
    "torch.HalfStorage": np.dtype("<f2"),
    "torch.BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "torch.LongStorage": np.dtype("<i8"),
    "torch.IntStorage": np.dtype("<i4"),
    "torch.ShortStorage": np.dtype("<i2"),
    "torch.CharStorage": np.dtype("i1"),
    "torch.ByteStorage": np.dtype("u1"),
    "torch.BoolStorage": np.dtype("?"),
}

# The globals in the metadata that training tools save. They are unpickled as `_UnpickleStub`.
_METADATA_GLOBALS = (
    "_codecs.encode",
    "argparse.Namespace",
    *(f"builtins.{name}" for name in ("bytearray", "bytes", "complex", "getattr", "set")),
    "collections.Counter",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"torch.{name}" for name in ("Size", "Tensor", "device")),
    *(f"torch.{name}" for name in ("bfloat16", "float16", "float32", "float64")),
    "torch.torch_version.TorchVersion",
)


class ForbiddenGlobalError(pickle.UnpicklingError):
    """A pickle references a global that is not allowlisted. The message is its qualified name."""


class _UnpickleStub:
    """Accepts and discards any constructor arguments and any pickled state."""

    def __init__(self, *arguments: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...


@dataclass
class _Storage:
    type_name: str  # not a dtype, because a pickle could replace that with an object dtype
    element_count: int
    buffer: bytes | memoryview = b""

    @property
    def byte_count(self) -> int:
        return self.element_count * _STORAGE_DTYPES[self.type_name].itemsize


@dataclass(frozen=True, slots=True)
class Tensor:
    """A strided view of a storage. `offset` and `strides` are in elements."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements, which exceeds the storage's if a stride is 0."""
        return math.prod(abs(int(length)) for length in self.shape)

    def to_numpy(self) -> np.ndarray:
        """Return a contiguous float32 copy.

        Raises:
            ValueError: from NumPy, if the view is out of the storage's bounds.
        """
        dtype, buffer = _STORAGE_DTYPES[self.storage.type_name], self.storage.buffer
        if not buffer:  # NumPy does not check the bounds of an empty buffer
            return np.zeros(0, np.float32).reshape(self.shape)
        byte_offset = int(self.offset) * dtype.itemsize
        byte_strides = [int(stride) * dtype.itemsize for stride in self.strides]
        view = np.ndarray(self.shape, dtype, buffer, byte_offset, byte_strides)
        return view.astype(np.float32, order="C")


def load_pth(path: Path) -> object:
    """Return the object that was saved to `path`, with a `Tensor` for each PyTorch tensor.

    Raises:
        ForbiddenGlobalError: if the file references a global that is not allowlisted.
        Exception: of any type, if the file is truncated or damaged.
    """
    with path.open("rb") as file:
        header = file.read(32)
    if header.startswith(_ZIP_SIGNATURE):
        return _load_zip_format(path)
    if _MAGIC_NUMBER in header:
        return _load_legacy_format(path)
    raise ValueError(f"unknown file signature {header!r}")


def _load_zip_format(path: Path) -> object:
    storages: dict[str, _Storage] = {}
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if sum(entry.file_size for entry in entries) > MAX_CHECKPOINT_BYTES:
            raise ValueError(f"the entries have more than {MAX_CHECKPOINT_BYTES} bytes")
        for entry in entries:
            if entry.CRC == 0:  # saved with `set_crc32_options(False)`
                del entry.CRC
        root = PurePosixPath(entries[0].filename).parts[0]
        byte_order = f"{root}/byteorder"
        if byte_order in archive.namelist() and archive.read(byte_order) != b"little":
            raise ValueError("the storages are not little-endian")
        content = _RestrictedUnpickler(
            io.BytesIO(archive.read(f"{root}/data.pkl")), storages
        ).load()
        for key, storage in storages.items():
            storage.buffer = archive.read(f"{root}/data/{key}")
    return content


def _load_legacy_format(path: Path) -> object:
    file_bytes = path.read_bytes()
    file = io.BytesIO(file_bytes)
    storages: dict[str, _Storage] = {}
    *_, content, storage_keys = (
        _RestrictedUnpickler(file, storages).load() for _ in range(_PICKLE_COUNT)
    )
    end = file.tell()
    for key in storage_keys:
        storage = storages[key]
        start = end + _ELEMENT_COUNT_BYTES
        element_count = int.from_bytes(file_bytes[end:start], "little")
        end = start + storage.byte_count
        if element_count != storage.element_count or end > len(file_bytes):
            raise EOFError(f"storage {key} does not have its {storage.element_count} elements")
        storage.buffer = memoryview(file_bytes)[start:end]
    return content


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only allowlisted globals, and records each referenced storage in `storages`."""

    def __init__(self, file: io.BytesIO, storages: dict[str, _Storage]) -> None:
        super().__init__(file, encoding="utf-8")
        self._storages = storages
        self._allowed_globals = {
            **dict.fromkeys(_METADATA_GLOBALS, _UnpickleStub),
            **{name: name for name in _STORAGE_DTYPES},
            "collections.OrderedDict": OrderedDict,
            "torch._tensor._rebuild_from_type_v2": lambda *arguments: Tensor(*arguments[2][:4]),
            "torch._utils._rebuild_tensor": lambda *arguments: Tensor(*arguments),
            "torch._utils._rebuild_tensor_v2": lambda *arguments: Tensor(*arguments[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
        }

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if qualified_name not in self._allowed_globals:
            raise ForbiddenGlobalError(qualified_name)
        return self._allowed_globals[qualified_name]

    def persistent_load(self, persistent_id: Any) -> _Storage:
        _, type_name, key, _device, element_count, *view_metadata = persistent_id
        if any(view_metadata):
            raise pickle.UnpicklingError("storage views of PyTorch before 0.4 are not supported")
        return self._storages.setdefault(key, _Storage(type_name, element_count))
