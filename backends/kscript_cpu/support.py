"""This process's native entry and allocator, each loaded on first need."""

import ctypes
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from kscript.ir.limits import deep_recursion
from kscript.runtime import dlpack
from kscript.runtime.arrays import DeviceArray
from kscript_cpu import records
from kscript_cpu.jit import Library, load_for_good, routines_code
from kscript_cpu.records import ALLOCATE, ENTRY, KNOWN_TYPES, MAX_KNOWN_TYPES, RELEASE, RUN, WORD_BYTES, KnownType

_NUMPY_API = {"PyArray_Scalar": 60, "PyArray_FromAny": 69, "PyArray_NewFromDescr": 94}
_NUMPY_TYPES = (np.ndarray, np.integer, np.int64, np.float16, np.float32, np.float64)
_OBJECTS = {
    **{"None": None, "NotImplemented": NotImplemented, "False": False, "bool": bool, "int": int, "float": float},
    **{f"numpy.{kind.__name__}": kind for kind in _NUMPY_TYPES},
}

_introduced: list[type] = []  # which also keeps them alive


@functools.cache
def allocator_library() -> Library:
    return load_for_good("allocator", [ALLOCATE, RELEASE])


@functools.cache
def entry_library() -> Library:
    records.verify_layouts()
    table = dlpack.capsule_address(np._core._multiarray_umath._ARRAY_API)  # type: ignore[attr-defined]
    imports = {name: ctypes.c_int64.from_address(table + WORD_BYTES * at).value for name, at in _NUMPY_API.items()}
    imports.update({name: id(thing) for name, thing in _OBJECTS.items()})
    return load_for_good("entry", [ENTRY, RUN, KNOWN_TYPES], imports)


@contextmanager
def entry_compiling_meanwhile() -> Iterator[None]:
    """LLVM works without the GIL, so a process's first call need not wait for the entry as well as for its kernel."""
    helper = threading.Thread(target=routines_code, args=["entry"])
    with deep_recursion():
        if not entry_library.cache_info().currsize:
            with suppress(RuntimeError):  # no thread may start while Python shuts down
                helper.start()
        try:
            yield
        finally:
            if helper.is_alive():
                helper.join()


def _lends(value: Any, view: np.ndarray[Any, Any]) -> bool:
    """Whether Python's buffer protocol gives what DLPack gave, as for JAX."""
    try:
        return np.asarray(memoryview(value)).__array_interface__ == view.__array_interface__
    except (BufferError, TypeError, ValueError):
        return False


def introduce(value: Any, view: np.ndarray[Any, Any]) -> None:
    """Let the entry take arrays of this type from now on, if it can. `value` has passed every check, as `view`."""
    kind = type(value)
    if kind in _introduced or len(_introduced) == MAX_KNOWN_TYPES:
        return
    # A described tensor does not say whether it is read-only, so the type must be one whose tensors are not.
    describe = dlpack.describing_function(kind) if view.flags.writeable and hasattr(kind, "__iadd__") else 0
    lends = not describe and not issubclass(kind, np.ndarray) and kind is not DeviceArray
    if lends and not (hasattr(kind, "__dlpack__") and dlpack.is_on_host(value) and _lends(value, view)):
        return
    with deep_recursion():
        if kind not in _introduced and len(_introduced) < MAX_KNOWN_TYPES:
            record = (KnownType * MAX_KNOWN_TYPES).from_address(entry_library()[KNOWN_TYPES])[len(_introduced)]
            if hasattr(kind, dlpack.NEGATED):
                record.attribute, record.method = id(sys.intern(dlpack.TRACKED)), id(sys.intern(dlpack.NEGATED))
            if kind is DeviceArray:
                record.cuda_view = id(sys.intern("_cuda_view"))
            record.current_stream = dlpack.exchange_table(kind).current_stream
            record.describe, record.lends, record.type = describe, lends, id(kind)
            _introduced.append(kind)
