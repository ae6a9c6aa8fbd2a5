"""Arrays that stay on a device, and copies between devices."""

import functools
import math
from typing import Any

import numpy as np

from kscript.ir.dtypes import BFLOAT16, DType
from kscript.ir.scalars import as_dtype
from kscript.runtime import dlpack
from kscript.runtime.arguments import Array as NumpyArray
from kscript.runtime.device import Device, device_named

_ALIGNMENT = 64


class Array:
    """What `ks.array` gives. `device` is the name of its device."""

    __slots__ = ()

    def numpy(self) -> NumpyArray:
        """A copy in the host's memory."""
        return np.array(self)

    def to(self, device: str) -> "Array":
        """This array if it is on `device`, or else a copy there."""
        return self if device == self.device else array(self, device)  # type: ignore[attr-defined]


class HostArray(np.ndarray[Any, Any], Array):
    """On the CPU it is a numpy array, aligned to a cache line."""

    __slots__ = ()

    def __array_wrap__(self, result: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        return result[()] if return_scalar else result

    def __dlpack__(self, **options: Any) -> Any:
        if self.dtype.name != BFLOAT16.name:
            return super().__dlpack__(**options)
        dlpack.labelled(capsule := self.view(np.uint16).__dlpack__(**options), BFLOAT16)  # which numpy cannot share
        return capsule


class DeviceArray(Array):
    """A dense array in the memory of `home`. `memory.view()` describes it to the argument checks."""

    def __init__(
        self, home: Device, shape: tuple[int, ...], dtype: DType, within: tuple[int, object] | None = None
    ) -> None:
        address, owner = within or home.allocate(max(math.prod(shape) * dtype.bytes, 1))
        byte_strides = tuple(math.prod(shape[axis + 1 :]) * dtype.bytes for axis in range(len(shape)))
        self.home = home
        self.memory = dlpack.Borrowed(address, dtype, shape, byte_strides, True, owner)

    @functools.cached_property
    def _cuda_view(self) -> NumpyArray | None:
        """What the native entry reads."""
        return self.memory.view() if self.home.dlpack_device[0] == dlpack.CUDA else None

    @property
    def device(self) -> str:
        return self.home.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.memory.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.memory.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.memory.dtype.bytes

    def part(self, offset: int, shape: tuple[int, ...], dtype: object) -> "DeviceArray":
        """A dense array in this one's memory, from `offset` bytes on."""
        element = as_dtype(dtype)
        if (
            min((offset, *shape)) < 0
            or offset % element.bytes
            or offset + math.prod(shape) * element.bytes > self.nbytes
        ):
            raise ValueError(f"{self!r} has no {element} part of shape {shape} at byte {offset}")
        return DeviceArray(self.home, shape, element, (self.memory.address + offset, self.memory.owner))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NumpyArray:
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a numpy array without a copy")
        result = np.empty(self.shape, self.dtype)
        if result.size:
            self.home.download(_as_bytes(result), self.memory.address)
        return np.asarray(result, dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.home.dlpack_device

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        if copy or dl_device not in (None, self.home.dlpack_device):
            raise BufferError(f"an array on {self.device} is shared only where it is; use .to(device) for a copy")
        if stream != dlpack.NO_STREAM:
            self.home.synchronize()
        return dlpack.lend(self.memory, self.home.dlpack_device, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.home.dlpack_device[0] != dlpack.CUDA or self.dtype.kind == "V":
            raise AttributeError(f"a {self.dtype} array on {self.device} has no CUDA array interface")
        data = self.memory.address if self.size else 0, False
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data, "stream": 1}

    def __reduce__(self) -> tuple[Any, ...]:
        return array, (self.numpy(), self.device)

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device}>"


def _as_bytes(dense: NumpyArray) -> NumpyArray:
    return dense.reshape(-1).view(np.uint8)


def _on_host(value: Any) -> NumpyArray:
    """A view where that is possible."""
    if isinstance(value, (np.ndarray, Array)) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    if not dlpack.is_on_host(value):
        raise TypeError(f"this {type(value).__name__} is on a GPU: give it to a kernel as it is, or move it to the CPU")
    return dlpack.borrow(value).view()


def empty(shape: int | tuple[int, ...], dtype: object = "float32", device: str = "cpu") -> Any:
    """An array that holds nothing yet."""
    lengths, element, home = np.broadcast_shapes(shape), as_dtype(dtype), device_named(device)
    if home is not None:
        return DeviceArray(home, lengths, element)
    storage = np.empty(math.prod(lengths) * element.bytes + _ALIGNMENT, np.uint8)
    return HostArray(lengths, element.numpy, storage, -storage.ctypes.data % _ALIGNMENT)


def array(values: Any, device: str = "cpu") -> Any:
    """A dense copy of `values` on `device`."""
    source = values if isinstance(values, DeviceArray) else _on_host(values)
    result = empty(source.shape, source.dtype, device)
    copy(result, source)
    return result


def copy(destination: Any, source: Any) -> None:
    """Fill one array from another of the same shape and type, on whichever devices they are."""
    if not hasattr(destination, "__dlpack__"):
        raise TypeError(f"the destination of a copy must be an array, but got a {type(destination).__name__}")
    into, out_of = (side if isinstance(side, DeviceArray) else _on_host(side) for side in (destination, source))
    if into.dtype.name != out_of.dtype.name:
        raise TypeError(f"cannot copy an array of {out_of.dtype} into one of {into.dtype}")
    if into.shape != out_of.shape:
        raise ValueError(f"cannot copy an array of shape {out_of.shape} into one of shape {into.shape}")
    if not into.size or into is out_of:
        return
    if isinstance(into, DeviceArray):
        if isinstance(out_of, DeviceArray) and out_of.home is into.home:
            into.home.copy(into.memory.address, out_of.memory.address, into.nbytes)
        else:
            into.home.upload(into.memory.address, _as_bytes(np.ascontiguousarray(out_of, into.dtype)))
    elif isinstance(out_of, DeviceArray) and into.flags.carray and into.dtype.isnative:
        out_of.home.download(_as_bytes(into), out_of.memory.address)
    else:
        np.copyto(into, out_of)
