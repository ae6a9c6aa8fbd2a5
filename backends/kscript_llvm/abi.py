"""The calling convention of a compiled kernel, which is free of Python.

    i32 @kernel(ptr %arguments, ptr %context)

`%arguments` is an array of `ARGUMENT`, one for each of `Program.arguments`: the data, the i64 shape and the i64 strides
in bytes. A scalar's data is its value in its own type, with a bool as one byte.

`%context` points at a `CONTEXT`, whose fields are listed in `ContextField`. The functions in it are

    ptr allocate(i64 bytes)         aligned to `ALIGNMENT`; null on failure; never asked for 0 bytes
    void release(ptr)               never given null
    ptr new_result(ptr context, i64 index, ptr shape)       the data of a dense array; null on failure
    i32 parallel_for(ptr context, ptr task, ptr closure, i64 start, i64 stop, double work)

`parallel_for` is called with `start < stop`. It runs `i32 task(ptr closure, i64 first, i64 last, ptr context)` on
chunks `range(first, last)`, and returns 0 or else the status of a chunk that failed.
"""

from dataclasses import dataclass
from enum import IntEnum

from kscript.errors import Span

ALIGNMENT = 64
FAULT_VALUES = 4

ARGUMENT = "{ptr, ptr, ptr}"
CONTEXT = f"{{ptr, ptr, ptr, ptr, i64, [{FAULT_VALUES} x i64]}}"


class ArgumentField(IntEnum):
    DATA = 0
    SHAPE = 1
    BYTE_STRIDES = 2


class ContextField(IntEnum):
    """The caller sets `FAULT` to 0. The first thread to fail stores its status there and fills `VALUES`."""

    ALLOCATE = 0
    RELEASE = 1
    NEW_RESULT = 2
    PARALLEL_FOR = 3
    FAULT = 4
    VALUES = 5


class Status(IntEnum):
    """`FIRST_FAULT + n` stands for entry `n` of the module's faults."""

    OK = 0
    DECLINED = 1  # this variant does not serve these arguments, and wrote nothing
    OUT_OF_MEMORY = 2
    FIRST_FAULT = 3


@dataclass(frozen=True, slots=True)
class Fault:
    """A way in which a kernel can stop. `message` is a `str.format` template whose `{}`s take the context's values."""

    failure: str  # "index", "memory" or a key of `errors.RAISED`
    message: str
    span: Span | None = None


@dataclass(frozen=True, slots=True)
class Module:
    """LLVM IR text. `needs_optimizer` says that it has hot scalar loops, which are left to LLVM's vectoriser."""

    text: str
    faults: tuple[Fault, ...] = ()
    needs_optimizer: bool = False
