"""Other libraries' arrays on the GPU: where their memory is, and which stream their work is on."""

import sys
from typing import Any

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.runtime import dlpack

UNKNOWN_STREAM = -1
_LEGACY_STREAM = 1  # as DLPack and the array interface number it


def is_on_gpu(value: Any) -> bool:
    if hasattr(type(value), "__dlpack_device__"):
        return bool(value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED))
    return hasattr(value, "__cuda_array_interface__")


def torch_stream(value: object) -> int | None:
    """The stream that torch would use next, if `value` is its tensor. 0 is the default stream."""
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(0) if torch and isinstance(value, torch.Tensor) else None


def borrow(value: Any) -> tuple[dlpack.Borrowed, int]:
    """The memory and its stream. If that is unknown, the owner has put its work before the default stream's."""
    has_dlpack = hasattr(value, "__dlpack__")
    if has_dlpack and (number := value.__dlpack_device__()[1]):
        raise BufferError(f"it is on GPU {number}, and kernels run on the first GPU that CUDA_VISIBLE_DEVICES shows")
    if (stream := torch_stream(value)) is not None:
        return dlpack.borrow(value, stream=dlpack.NO_STREAM), stream
    try:
        described = value.__cuda_array_interface__
    except (AttributeError, RuntimeError, TypeError):  # which some raise for types that it cannot name
        described = {}
    stream = described.get("stream") or UNKNOWN_STREAM
    memory = dlpack.borrow(value, stream=_LEGACY_STREAM) if has_dlpack else _from_interface(value, described)
    return memory, 0 if stream == _LEGACY_STREAM else stream


def _from_interface(owner: object, described: dict[str, Any]) -> dlpack.Borrowed:
    element = np.dtype(described["typestr"])
    if described.get("mask") is not None or not element.isnative:
        raise BufferError("it has a mask, or the other byte order")
    shape, (address, read_only) = tuple(described["shape"]), described["data"]
    strides = described.get("strides") or np.cumprod([element.itemsize, *shape[:0:-1]])[::-1][: len(shape)].tolist()
    return dlpack.Borrowed(address, as_dtype(element), shape, tuple(strides), not read_only, owner)
