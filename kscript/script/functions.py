"""The `ks.` names that a kernel may use, as plain Python. The parser recognises them by identity."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import update_wrapper
from typing import Any, TypeAlias

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.script.elementwise import Value
from kscript.script.source import source_of

__all__ = [
    "alloc_buffer", "atomic", "axis", "block", "checked", "greatest", "grid", "init", "inline", "least", "parallel",
    "pipeline", "prefetch", "reads", "store_at", "tensorize", "thread_binding", "unravel", "unroll", "vectorized",
    "where", "writes",
]  # fmt: skip

Extent: TypeAlias = int | tuple[int, int]


def _range(start: int, stop: int | None) -> range:
    return range(start) if stop is None else range(start, stop)


def grid(*extents: int) -> Iterator[Any]:
    """Nested loops, the first outermost: `for i, j in ks.grid(M, N)`."""
    return iter(range(extents[0])) if len(extents) == 1 else itertools.product(*map(range, extents))


def parallel(start: int, stop: int | None = None) -> range:
    """`range`, with its iterations shared among threads. They must be independent."""
    return _range(start, stop)


def vectorized(start: int, stop: int | None = None) -> range:
    """`range`, with its iterations run as the lanes of vectors."""
    return _range(start, stop)


def unroll(start: int, stop: int | None = None) -> range:
    """`range`, with its body repeated once per iteration. The extent must be a constant."""
    return _range(start, stop)


def thread_binding(start: int, stop: int | str | None = None, thread: str = "") -> range:
    """`range`, with its iterations bound to a GPU axis: `ks.thread_binding(n, "threadIdx.x")`."""
    return _range(start, None if isinstance(stop, str) else stop)


def unravel(index: int, *extents: int) -> Iterator[Any]:
    """The loops that `fuse` merged: one iteration with the row-major digits of `index`, or none if it is too large."""
    if all(extent > 0 for extent in extents) and 0 <= index < math.prod(extents):
        digits: list[int] = []
        for extent in reversed(extents):
            index, digit = divmod(index, extent)
            digits.insert(0, digit)
        yield digits[0] if len(digits) == 1 else tuple(digits)


def block(name: str = "", streaming: bool = False) -> AbstractContextManager[None]:
    """Name the statements inside, for schedules to refer to. `streaming` stores bypass the caches."""
    return nullcontext()


class axis:
    """The coordinates of a block. An extent is a size, or `(start, stop)`."""

    @staticmethod
    def remap(kinds: str, loops: Sequence[int]) -> Any:
        """One axis per loop, with that loop's extent: "S" is spatial, "R" reduces and "O" is ordered."""
        return loops[0] if len(loops) == 1 else tuple(loops)

    @staticmethod
    def spatial(extent: Extent, value: int) -> int:
        """An axis that picks the cell that is written."""
        return value

    @staticmethod
    def reduce(extent: Extent, value: int) -> int:
        """An axis along which one cell is updated, in any order."""
        return value

    @staticmethod
    def ordered(extent: Extent, value: int) -> int:
        """An axis whose iterations must keep their order."""
        return value


def init() -> AbstractContextManager[None]:
    """Statements that run once per cell before its reduction, even when the range is empty."""
    return nullcontext()


def where(guard: object) -> None:
    """Run the enclosing block only where `guard` holds."""


def reads(*regions: object) -> None:
    """Declare what the enclosing block reads. The declaration is checked against the body."""


def writes(*regions: object) -> None:
    """Declare what the enclosing block writes. The declaration is checked against the body."""


def alloc_buffer(
    shape: int | Sequence[int], dtype: object = "float32", scope: str = "global", align: object = ()
) -> np.ndarray[Any, Any]:
    """A temporary that holds nothing yet. Each `(axis, factor, offset)` of `align` pads that axis's stride."""
    return np.zeros(shape, as_dtype(dtype).numpy)


class inline:
    """A helper whose body is written out wherever a kernel calls it. Python can still call it."""

    def __init__(self, helper: Callable[..., Any]) -> None:
        self.source = source_of(helper)
        self._helper = helper
        update_wrapper(self, helper)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._helper(*args, **kwargs)


def store_at(*buffers: object) -> None:
    """Keep these temporaries in storage that lasts for one iteration of the enclosing loop."""


def pipeline(stages: int) -> None:
    """On a GPU, fetch the enclosing loop's shared tiles `stages - 1` iterations ahead."""


def tensorize(intrinsic: str) -> None:
    """On a GPU, run the matrix product in the enclosing loop on tensor cores."""


def prefetch(cell: object) -> None:
    """Hint that a cell will soon be read. Its indices may be out of range."""


def atomic() -> None:
    """Make the reduction in the enclosing block safe to run from several threads at once."""


def greatest(best: Value, candidate: Value) -> Value:
    """`candidate` if it is above `best`, so NaN is skipped. Of `(value, index)` pairs that tie, the lower index."""
    if isinstance(best, tuple):
        wins = candidate[0] > best[0] or (candidate[0] == best[0] and candidate[1] < best[1])
        return candidate if wins else best
    return candidate if candidate > best else best


def least(best: Value, candidate: Value) -> Value:
    """`candidate` if it is below `best`, so NaN is skipped. Of `(value, index)` pairs that tie, the lower index."""
    if isinstance(best, tuple):
        wins = candidate[0] < best[0] or (candidate[0] == best[0] and candidate[1] < best[1])
        return candidate if wins else best
    return candidate if candidate < best else best


def checked(value: int, size: int, from_end: bool = False) -> int:
    """`value` if it is in `range(size)`, or else an `IndexError`. With `from_end`, -1 is the last index."""
    index = int(value) + size if from_end and value < 0 else int(value)
    if not 0 <= index < size:
        raise IndexError(f"index {value} is out of range for size {size}")
    return index
