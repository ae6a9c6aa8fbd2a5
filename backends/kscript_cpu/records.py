"""The tables that drive the native entry, and the parts of numpy's and Python's objects that it reads."""

import ctypes
from enum import IntEnum

import numpy as np

from kscript_cpu.routines import words
from kscript_llvm.abi import FAULT_VALUES, ArgumentField, ContextField

C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
TYPE_TAG_MASK = -1 << 32 | 0x02 << 16  # the type number, and the bit that tells '>' from the other byte orders
ALIAS_BITS = 62


class Object(ctypes.Structure):
    """`payload` is a tuple's length, or the value of a float or of a numpy scalar."""

    _fields_ = words("references", "type", "payload", "first_item")


class Array(ctypes.Structure):
    _fields_ = (
        *words("references", "type", "data"),
        ("rank", ctypes.c_int32),
        *words("shape", "strides", "base", "dtype"),
        ("flags", ctypes.c_int32),
    )


class NumpyType(ctypes.Structure):
    _fields_ = words("references", "type", "scalar_type", "tag")


class Form(IntEnum):
    """How a value crosses between Python and a kernel."""

    ARRAY = 0
    NUMPY_SCALAR = 1
    INTEGER = 2
    BOOL = 3
    FLOAT32 = 4
    FLOAT64 = 5


class Parameter(ctypes.Structure):
    """An array has `type_tag` and all of `flags`. A scalar has `numpy_type`, or is a number that `form` allows."""

    _fields_ = words(
        "name", "default", "form", "numpy_type", "type_tag", "rank", "item_bytes", "flags", "salt", "lowest", "highest"
    )


class Pair(ctypes.Structure):
    """Two arrays, one of them written. `alias_bit` is 0 unless they could be the very same view."""

    _fields_ = words("first", "second", "alias_bit")


class Result(ctypes.Structure):
    _fields_ = words("form", "dtype", "rank")


class Signature(ctypes.Structure):
    """A call with at least `large` elements releases the GIL. `routes` is a linked list."""

    _fields_ = words(
        *("parameters", "parameter_count", "positional_count", "pairs", "pair_count"),
        *("results", "result_count", "returns_tuple", "large", "routes"),
    )


class Code(ctypes.Structure):
    """A loaded variant. `fail` is a Python function that raises the exception for a status and a fault's values."""

    _fields_ = words("kernel", "allocate", "release", "parallel_for", "fail")


class Route(ctypes.Structure):
    """Code to try on calls with this hash of their layouts, these alias bits and at most this many elements."""

    _fields_ = words("next", "code", "layout", "aliases", "most_elements")


class Argument(ctypes.Structure):
    _fields_ = words(*(field.name.lower() for field in ArgumentField))


class Extent(ctypes.Structure):
    """The addresses that an array spans. For a scalar, `low` holds its value."""

    _fields_ = words("low", "high")


class Call(ctypes.Structure):
    """A kernel's context, followed by what `new_result` needs."""

    _fields_ = (
        *words(*(field.name.lower() for field in ContextField if field is not ContextField.VALUES)),
        ("values", ctypes.c_int64 * FAULT_VALUES),
        *words("signature", "results", "elements", "thread_state"),
    )


def type_tag(dtype: np.dtype[np.generic]) -> int:
    return dtype.num << 32


def verify_layouts() -> None:
    """Refuse a numpy or Python whose objects the entry would misread."""
    array, swapped, items = np.zeros((2, 3), np.int16), np.dtype(">i2"), (None, None)
    seen, pair = Array.from_address(id(array)), ctypes.c_int64 * 2
    scalars = (np.int64(7), float.fromhex("0x7p-1074"))
    agreements = (
        (seen.type, seen.data, seen.rank) == (id(np.ndarray), array.ctypes.data, 2),
        (seen.dtype, seen.flags) == (id(array.dtype), array.flags.num),
        NumpyType.from_address(id(array.dtype)).tag & TYPE_TAG_MASK == type_tag(array.dtype),
        NumpyType.from_address(id(swapped)).tag & TYPE_TAG_MASK != type_tag(swapped),
        all(Object.from_address(id(scalar)).payload == 7 for scalar in scalars),
        (Object.from_address(id(items)).payload, Object.from_address(id(items)).first_item) == (2, id(None)),
    )
    if not all(agreements) or (*pair.from_address(seen.shape), *pair.from_address(seen.strides)) != (2, 3, 6, 2):
        raise RuntimeError(f"kscript does not know how numpy {np.__version__} on this Python lays out its objects")
