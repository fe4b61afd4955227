"""The reader of both formats of `torch.save`."""

import collections
import zipfile

import numpy as np
import pytest

from crnet_jax import InputError
from crnet_jax.weights import pth
from crnet_jax.weights.torch_checkpoint import read_torch_checkpoint

torch = pytest.importorskip("torch")


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save_checkpoint(request, tmp_path):
    def save(content):
        torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=request.param)
        return tmp_path / "a.pth"

    return save


def test_views_and_dtypes_match_pytorch(save_checkpoint):
    base = torch.arange(60.0).reshape(3, 4, 5)
    state_dict = {
        **{str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double)},
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "empty": base[:0] + 1,
        "scalar": torch.tensor(7),
        "boolean": base > 9,
        "parameter": torch.nn.Parameter(base),
        "expanded": base[0, 0].expand(2, 5),
        "tensor with attribute": base + 1,
        "parameter with attribute": torch.nn.Parameter(base + 2),
    }
    state_dict["tensor with attribute"].note = state_dict["parameter with attribute"].note = 1
    metadata = collections.Counter([200, 260]), {1}, b"\xff", base.shape, base.device, base.dtype
    content = {"state_dict": state_dict, "metadata": metadata}
    tensors = read_torch_checkpoint(save_checkpoint(content)).tensors
    assert tensors.keys() == state_dict.keys()
    for key, value in state_dict.items():
        np.testing.assert_array_equal(tensors[key], value.detach().float().numpy(), strict=True)


def test_file_truncated_at_any_length_is_rejected(save_checkpoint):
    path = save_checkpoint({"a": torch.ones(3), "b": torch.ones(2)})
    file_bytes = path.read_bytes()
    for length in range(len(file_bytes)):
        path.write_bytes(file_bytes[:length])
        with pytest.raises(InputError, match=r"a\.pth: (truncated|rejected)"):
            read_torch_checkpoint(path)


@pytest.mark.parametrize(("offset", "stride"), [(1, 1), (-1, 1), (0, 2), (0, -1)])
@pytest.mark.parametrize("element_count", [0, 3])
def test_out_of_bounds_view_is_rejected(save_checkpoint, element_count, offset, stride):
    storage = pth.load_pth(save_checkpoint(torch.ones(element_count))).storage
    with pytest.raises((ValueError, TypeError), match=r"buffer|offset|reshape"):
        pth.Tensor(storage, offset, (3,), (stride,)).to_numpy()


def test_huge_view_of_small_storage_is_rejected(save_checkpoint):
    with pytest.raises(InputError, match=r"a\.pth: truncated, damaged"):
        read_torch_checkpoint(save_checkpoint({"a": torch.ones(1).expand(2**20, 2**20)}))


def test_zip_checksums_are_verified_only_if_present(tmp_path):
    path, values = tmp_path / "a.pth", np.arange(100, dtype=np.float32)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": torch.tensor(values)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_array_equal(read_torch_checkpoint(path).tensors["a"], values)

    torch.save({"a": torch.tensor(values)}, path)
    path.write_bytes(path.read_bytes().replace(values.tobytes(), values[::-1].tobytes()))
    with pytest.raises(InputError, match=r"a\.pth: truncated, damaged") as error:
        read_torch_checkpoint(path)
    assert isinstance(error.value.__cause__, zipfile.BadZipFile)
