"""Shares tensors with other libraries through DLPack, on any device. numpy's own support lacks bfloat16 and GPUs."""

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from kscript.ir.dtypes import DTYPES, DType

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
NO_STREAM = -1  # as `stream`, asks the producer not to synchronise

# What makes a torch tensor unfit to share: an attribute that its `__dlpack__` heeds, and a method that it does not.
TRACKED, NEGATED = "requires_grad", "is_neg"

_VERSION = (1, 0)
_HOSTS = (CPU, CUDA_HOST)
_READ_ONLY, _IS_COPY = 1, 2
_KINDS = ("int", "uint", "float", "handle", "bfloat", "complex", "bool")


class Tensor(ctypes.Structure):
    """`dtype` is what `type_code` gives, and `strides` count elements."""

    _fields_ = (
        ("data", ctypes.c_int64),
        *((name, ctypes.c_int32) for name in ("device_type", "device_id", "rank", "dtype")),
        *((name, ctypes.c_int64) for name in ("shape", "strides", "byte_offset")),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("major", "minor")),
        *((name, ctypes.c_uint64) for name in ("manager", "deleter", "flags")),
        ("tensor", Tensor),
    )


class _ExchangeTable(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("major", "minor")),
        *((name, ctypes.c_int64) for name in ("previous", "allocate", "from_python", "to_python")),
        *((name, ctypes.c_int64) for name in ("describe", "current_stream")),
    )


def python_function(name: str, returns: Any, *params: Any) -> Any:
    """A function of Python's C API, without changing the prototypes that `ctypes.pythonapi` shares with everyone."""
    return ctypes.PYFUNCTYPE(returns, *params)((name, ctypes.pythonapi))


_capsule_name = python_function("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
_capsule_pointer = python_function("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)


def capsule_address(capsule: object) -> int:
    address: int = _capsule_pointer(capsule, _capsule_name(capsule))
    return address


def type_code(dtype: DType) -> int:
    """The kind, the bits and the one lane of a DLDataType, read as one number."""
    return _KINDS.index(dtype.name.rstrip("0123456789")) | dtype.bits << 8 | 1 << 16


_TYPES = {type_code(dtype): dtype for dtype in DTYPES.values()}


class _Outline(np.ndarray[Any, Any]):
    """The layout of memory that the host cannot read. Debuggers and tracebacks that print it must not try to."""

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on a device>"

    __str__ = __repr__


class Borrowed(NamedTuple):
    """Memory that stays valid for as long as `owner` lives."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    writable: bool
    owner: object
    is_on_host: bool = False

    def view(self) -> np.ndarray[Any, Any]:
        """An array over this memory. For a device's memory it tells the layout, and its cells must not be touched."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype.numpy)
        description = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"|V{self.dtype.bytes}",
            "shape": self.shape,
            "strides": self.byte_strides,
        }
        cells = np.asarray(SimpleNamespace(__array_interface__=description, owner=self.owner))
        return cells.view(self.dtype.numpy, np.ndarray if self.is_on_host else _Outline)


def is_on_host(value: Any) -> bool:
    return not hasattr(value, "__dlpack_device__") or value.__dlpack_device__()[0] in _HOSTS


def _contents(capsule: object) -> tuple[Tensor, int | None]:
    if _capsule_name(capsule) != b"dltensor_versioned":
        return Tensor.from_address(capsule_address(capsule)), None
    managed = _Versioned.from_address(capsule_address(capsule))
    if managed.major != _VERSION[0]:  # Another may lay out all the rest differently.
        raise BufferError(f"it uses version {managed.major} of DLPack, and kscript reads version {_VERSION[0]}")
    return managed.tensor, managed.flags


def exchange_table(kind: type) -> _ExchangeTable:
    """The addresses of this type's C functions, which are 0 if it has none."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule":
        return _ExchangeTable()
    table = _ExchangeTable.from_address(capsule_address(capsule))
    return table if table.major == _VERSION[0] else _ExchangeTable()


def describing_function(kind: type) -> int:
    """The address of the C function with which this type fills in a `Tensor` for an instance, or 0."""
    return int(exchange_table(kind).describe)


def described(value: object) -> Tensor:
    """What the `describing_function` of its type says. The pointers in it are valid until Python runs again."""
    describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(describing_function(type(value)))
    try:
        describe(value, ctypes.addressof(tensor := Tensor()))
    except (RuntimeError, TypeError, ValueError) as error:
        raise BufferError(error) from None
    return tensor


def labelled(capsule: object, dtype: DType) -> Tensor:
    """Change the element type in a capsule, and give its tensor."""
    tensor, _ = _contents(capsule)
    tensor.dtype = type_code(dtype)
    return tensor


def lend(memory: Borrowed, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """A capsule for another library. numpy makes it and minds its lifetime; only the labels are changed."""
    capsule = memory.view().view(f"u{memory.dtype.bytes}").__dlpack__(max_version=max_version)
    tensor = labelled(capsule, memory.dtype)
    tensor.data, (tensor.device_type, tensor.device_id) = memory.address, device
    return capsule


def borrow(value: Any, **options: object) -> Borrowed:
    """`options`, such as `stream`, go to `__dlpack__`. Raises `BufferError` for what kernels cannot use in place."""
    if hasattr(value, NEGATED) and getattr(value, NEGATED)():
        raise BufferError("its sign is flipped lazily, which DLPack cannot say; use .resolve_neg()")
    try:
        capsule = value.__dlpack__(max_version=_VERSION, **options)
    except TypeError:  # a producer from before DLPack 1.0
        capsule = value.__dlpack__(**options)
    tensor, flags = _contents(capsule)
    # The old capsule has no flags, but immutable arrays, such as JAX's, have no operators that work in place.
    writable = hasattr(value, "__iadd__") if flags is None else not flags & (_READ_ONLY | _IS_COPY)
    if tensor.dtype not in _TYPES:
        raise BufferError(f"kernels have no element type {getattr(value, 'dtype', 'like its own')}")
    dtype, numbers = _TYPES[tensor.dtype], ctypes.c_int64 * tensor.rank
    shape = tuple(numbers.from_address(tensor.shape))
    if not tensor.data and 0 not in shape:
        raise BufferError("it has no memory")
    dense = (math.prod(shape[axis + 1 :]) for axis in range(tensor.rank))
    steps = numbers.from_address(tensor.strides) if tensor.strides else dense
    byte_strides = tuple(step * dtype.bytes for step in steps)
    # The capsule stays unconsumed, so that it gives the memory back when it goes.
    address, owner = tensor.data + tensor.byte_offset, (capsule, value)
    return Borrowed(address, dtype, shape, byte_strides, writable, owner, tensor.device_type in _HOSTS)
