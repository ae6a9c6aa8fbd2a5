"""The native memory of one list or dict, and the conversion of numbers to and from its 64-bit words."""

import ctypes
import functools
import numbers
import struct
import threading
from types import SimpleNamespace
from typing import Any

import numpy as np

from kscript.ir.dtypes import BOOL, DTYPES, FLOAT64, INT64, UINT64, DType
from kscript.ir.scalars import as_dtype, convert_number
from kscript_cpu import containers
from kscript_cpu.jit import load_for_good
from kscript_llvm.containers import ROUTINE_PREFIX

Words = np.ndarray[Any, np.dtype[np.int64]]

_WORD, _REAL = struct.Struct("q"), struct.Struct("d")
_WORD_TYPE, _REAL_TYPE = np.dtype(np.int64), np.dtype(np.float64)
_Words = ctypes.c_int64 * (1 << 56)  # one type for every length, since making a type is slow


@functools.cache
def _routines() -> SimpleNamespace:
    names = {name: ROUTINE_PREFIX + name for name in containers.DEFINITIONS}
    library = load_for_good("containers", names.values())
    signatures = {name: ctypes.PYFUNCTYPE(*[ctypes.c_int64] * (1 + containers.arity(name))) for name in names}
    return SimpleNamespace(**{name: signatures[name](library[symbol]) for name, symbol in names.items()})


class Storage:
    """`handle` is what a kernel gets. Whoever calls a routine or holds an address must hold `lock`."""

    def __init__(self) -> None:
        self.header = containers.Header()
        self.address = ctypes.addressof(self.header)
        self.handle = np.array(self.address, np.int64)
        self.lock = threading.RLock()
        self.routines = _routines()

    def words(self, count: int) -> Words:
        """A view of the first items, which is valid until the container changes."""
        memory: Any = _Words.from_address(self.header.items or self.address)
        return np.frombuffer(memory, _WORD_TYPE, count)

    def release(self) -> None:
        """Free the items, which leaves an empty container."""
        if self.header.items:
            self.routines.release(self.address)

    def __reduce__(self) -> Any:
        raise TypeError("the storage of a container cannot be shared; copy the container")


def cell(address: int) -> ctypes.c_int64:
    if not address:
        raise MemoryError("this container cannot grow any further")
    return ctypes.c_int64.from_address(address)


@functools.lru_cache(64)
def _type_of_class(kind: type) -> DType | None:
    if issubclass(kind, np.generic) and (name := np.dtype(kind).name) in DTYPES:
        return DTYPES[name]
    if not issubclass(kind, numbers.Real):
        return None
    return BOOL if issubclass(kind, bool) else INT64 if issubclass(kind, numbers.Integral) else FLOAT64


def type_of(value: object) -> DType:
    if (dtype := _type_of_class(type(value))) is None:  # type: ignore[arg-type]
        raise TypeError(f"ks.List and ks.Dict hold numbers, not {value!r}")
    return dtype


def _check_kind(given: DType, dtype: DType, shown: object) -> None:
    if (given.is_float and not dtype.is_float) or (dtype is BOOL and given is not BOOL):
        raise TypeError(f"this container takes {dtype} here, but got the {given} {shown}")


def _check_range(lowest: int, highest: int, dtype: DType) -> None:
    if lowest < dtype.lowest or highest > dtype.highest:
        raise OverflowError(f"{lowest if lowest < dtype.lowest else highest} does not fit in {dtype}")


def to_word(value: Any, dtype: DType) -> int:
    if type(value) is int and dtype is INT64 and value.bit_length() < 64:
        return value
    _check_kind(type_of(value), dtype, value)
    if dtype.is_float:
        return int(_WORD.unpack(_REAL.pack(convert_number(float(value), dtype)))[0])
    _check_range(whole := int(value), whole, dtype)
    return whole - (1 << 64) if whole > INT64.highest else whole


def from_word(word: int, dtype: DType) -> Any:
    if dtype is INT64:
        return word
    if dtype.is_float:
        return _REAL.unpack(_WORD.pack(word))[0]
    return bool(word) if dtype is BOOL else word % (1 << 64) if dtype is UINT64 else word


def to_words(values: np.ndarray[Any, Any], dtype: DType) -> Words:
    if values.dtype == dtype.numpy and dtype.bits == 64:
        return values.view(_WORD_TYPE)
    _check_kind(as_dtype(values.dtype), dtype, "array")
    if dtype.is_float:
        with np.errstate(over="ignore"):
            return values.astype(dtype.numpy).astype(np.float64).view(np.int64)
    if values.size:
        _check_range(int(values.min()), int(values.max()), dtype)
    return values.astype(np.int64)


def from_words(words: Words, dtype: DType) -> np.ndarray[Any, Any]:
    """A copy, in the elements' own type."""
    return (words.view(_REAL_TYPE) if dtype.is_float else words).astype(dtype.numpy)
