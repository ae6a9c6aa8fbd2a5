"""Other libraries' arrays on the GPU: where their memory is, and which stream their work is on."""

import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.runtime import dlpack

UNKNOWN_STREAM = -1
_LEGACY_STREAM = 1  # as DLPack and the array interface number it


def torch_stream(value: object) -> int | None:
    """The stream that torch would use next, if `value` is its tensor. 0 is the default stream."""
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(0) if torch and isinstance(value, torch.Tensor) else None


def _array_interface(value: Any) -> tuple[dict[str, Any], int]:
    """What the value says of itself, which may be nothing, and its stream."""
    try:
        described = value.__cuda_array_interface__
    except (AttributeError, RuntimeError, TypeError):  # which some raise for types that it cannot name
        described = {}
    stream = described.get("stream") or UNKNOWN_STREAM
    return described, 0 if stream == _LEGACY_STREAM else stream


class Summary(NamedTuple):
    address: int
    stream: int
    layout: Hashable


def summary(value: Any) -> Summary | None:
    """All that `borrow` would find, for an array that names its stream and its type, as CuPy's do."""
    described, stream = _array_interface(value)
    if stream == UNKNOWN_STREAM or described.get("mask") is not None or "V" in described["typestr"]:
        return None
    address, read_only = described["data"]
    device = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else None
    layout = described["typestr"], (*described["shape"],), (*(described.get("strides") or ()),), read_only, device
    return Summary(address, stream, layout)


def borrow(value: Any) -> tuple[dlpack.Borrowed, int]:
    """The memory and its stream. If that is unknown, the owner has put its work before the default stream's."""
    has_dlpack = hasattr(value, "__dlpack__")
    if has_dlpack and (number := value.__dlpack_device__()[1]):
        raise BufferError(f"it is on GPU {number}, and kernels run on the first GPU that CUDA_VISIBLE_DEVICES shows")
    if (stream := torch_stream(value)) is not None:
        return dlpack.borrow(value, stream=dlpack.NO_STREAM), stream
    described, stream = _array_interface(value)
    if not has_dlpack:
        return _from_interface(value, described), stream
    return dlpack.borrow(value, stream=_LEGACY_STREAM if stream == UNKNOWN_STREAM else dlpack.NO_STREAM), stream


def _from_interface(owner: object, described: dict[str, Any]) -> dlpack.Borrowed:
    element = np.dtype(described["typestr"])
    if described.get("mask") is not None or not element.isnative:
        raise BufferError("it has a mask, or the other byte order")
    shape, (address, read_only) = tuple(described["shape"]), described["data"]
    strides = described.get("strides") or np.cumprod([element.itemsize, *shape[:0:-1]])[::-1][: len(shape)].tolist()
    return dlpack.Borrowed(address, as_dtype(element), shape, tuple(strides), not read_only, owner)
