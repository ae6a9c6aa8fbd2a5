"""The records that Python and the native routines share, and the parts of numpy's and Python's objects they read."""

import ctypes
from enum import IntEnum
from typing import Any

import numpy as np

from kscript_llvm.abi import FAULT_VALUES, ArgumentField, ContextField

# The symbols of a kernel, and of the routines around it.
KERNEL, ENTRY, RUN, KNOWN_TYPES = "kernel", "kscript_entry", "kscript_run", "kscript_known_types"
ALLOCATE, RELEASE = "kscript_allocate", "kscript_release"
PARALLEL_FOR, POOL = "kscript_parallel_for", "kscript_pool"

WORD_BYTES = 8
OPAQUE_BYTES = 128  # room for a pthread_attr_t, a sigset_t, or a pair of cache lines
MAX_THREADS = 512
MAX_KNOWN_TYPES = 16
C_CONTIGUOUS, ALIGNED, WRITEABLE = 0x1, 0x100, 0x400
TYPE_TAG_MASK = -1 << 32 | 0x02 << 16  # the type number, and the bit that tells '>' from the other byte orders
ALIAS_BITS = 62
ARGUMENT_COUNT_MASK = (1 << 63) - 1  # clears PY_VECTORCALL_ARGUMENTS_OFFSET


def words(*names: str) -> list[tuple[str, Any]]:
    """The `_fields_` of a record of words."""
    return [(name, ctypes.c_int64) for name in names]


class Object(ctypes.Structure):
    """`payload` is a tuple's length, or the value of a float or of a numpy scalar."""

    _fields_ = (
        *words("references", "type", "payload"),
        ("cached_hash", ctypes.c_char * (tuple.__basicsize__ - 3 * WORD_BYTES)),  # from Python 3.14 on
        *words("first_item"),
    )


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
    PARAMETER = 6


class Parameter(ctypes.Structure):
    """A value of `numpy_type` is read as it is. Any other is adapted, or is a number that `form` allows.

    An array has `type_tag` and all of `flags`, and is on the first device of DLPack's `device_type`.
    """

    _fields_ = words(
        *("name", "default", "form"),
        *("type_tag", "dtype", "dlpack_type", "device_type", "rank", "item_bytes", "flags", "salt"),
        *("numpy_type", "lowest", "highest"),
    )


class KnownType(ctypes.Structure):
    """A subclass of numpy's array, or a type whose DLPack function `describe` fills in a tensor.

    If they are given, the entry takes only an object whose `attribute` and whose `method()` are False.
    Or it is a type that `lends` its memory through Python's buffer protocol, or whose attribute `cuda_view` is None
    or a numpy array that describes memory on the GPU.
    """

    _fields_ = words("type", "describe", "current_stream", "attribute", "method", "lends", "cuda_view")


class Pair(ctypes.Structure):
    """Two arrays, one of them written. `alias_bit` is 0 unless they could be the very same view."""

    _fields_ = words("first", "second", "alias_bit")


class Result(ctypes.Structure):
    """`source` is its index among the results that the kernel makes, or for `Form.PARAMETER` among the parameters."""

    _fields_ = words("form", "dtype", "rank", "source")


class Signature(ctypes.Structure):
    """A call with at least `large` elements releases the GIL. `routes` is a linked list.

    `results` are those that the kernel makes, and `returned` has the parameters that it hands back among them.
    """

    _fields_ = words(
        *("parameters", "parameter_count", "positional_count", "pairs", "pair_count"),
        *("results", "result_count", "returned", "returned_count", "returns_tuple", "large", "routes"),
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
    """A kernel's context, followed by what `new_result` needs, and by the `Code` that is running."""

    _fields_ = (
        *words(*(field.name.lower() for field in ContextField if field is not ContextField.VALUES)),
        ("values", ctypes.c_int64 * FAULT_VALUES),
        *words("signature", "results", "elements", "thread_state", "code"),
    )


def _padding(name: str, used_words: int) -> tuple[str, type]:
    return name, ctypes.c_char * (OPAQUE_BYTES - 8 * used_words)


class Share(ctypes.Structure):
    """The iterations `range(end - left, end)` are unclaimed. The share's own worker sleeps on `condition`."""

    _fields_ = (
        *words("left", "end", "asleep"),
        _padding("after_asleep", 3),
        ("mutex", ctypes.c_int64 * 8),
        ("condition", ctypes.c_int64 * 8),
    )


class Pool(ctypes.Structure):
    """All zeros is a valid state. The host sets `threads`, and `least_work` to send even tiny loops to the workers."""

    _fields_ = (
        *words("threads", "least_work", "workers", "busy", "last_alone"),
        _padding("after_last_alone", 5),
        *words("task", "closure", "context", "participants", "grain", "status"),
        _padding("after_status", 6),
        *words("unfinished"),
        _padding("after_unfinished", 1),
        ("shares", Share * MAX_THREADS),
    )


def layout_code(steps: tuple[int | None, ...]) -> int:
    """What the entry's `measure` gives for an array with these strides, where None is any but -1, 0 and 1."""
    code = 1
    for step in steps:
        code = code * 4 + (0 if step is None else step + 2)
    return code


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
