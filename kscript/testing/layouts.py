"""Arrays laid out in the ways that callers have them, inside a larger allocation whose other bytes are guards."""

import math
from dataclasses import dataclass
from enum import Enum

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.testing.bounded import Array
from kscript.testing.values import poison

_GUARD_BYTES = 256  # a few of the widest vectors
_ALIGNMENT = 64
_ROW_PADDING = 3


class Layout(Enum):
    DENSE = "dense"
    OFFSET = "offset"
    PADDED = "padded"
    STRIDED = "strided"
    REVERSED = "reversed"
    TRANSPOSED = "transposed"
    UNALIGNED = "unaligned"


STRIDING = (Layout.PADDED, Layout.STRIDED, Layout.TRANSPOSED, Layout.REVERSED)  # which are compiled for separately


@dataclass(frozen=True, slots=True)
class Placed:
    """`array` is a view into the bytes of `storage`."""

    array: Array
    storage: Array

    def guards_hold(self, before: Array, contents: Array) -> bool:
        """Whether only the array's own cells differ from the bytes `before`, when it held `contents`."""
        after = self.array.copy()
        self.array[...] = contents
        same = np.array_equal(self.storage, before)
        self.array[...] = after
        return same


def place(contents: Array, layout: Layout) -> Placed:
    shape, item = contents.shape, contents.itemsize
    if contents.ndim and layout is Layout.PADDED:
        shape = (*shape[:-1], shape[-1] + _ROW_PADDING)
    elif contents.ndim and layout is Layout.STRIDED:
        shape = (*shape[:-1], shape[-1] * 2)
    size = math.prod(shape) * item
    guards = poison(as_dtype(contents.dtype), ((size + 2 * _GUARD_BYTES + 2 * _ALIGNMENT) // item,))
    storage = guards.view(np.uint8)
    start = _GUARD_BYTES + -storage.ctypes.data % _ALIGNMENT + {Layout.OFFSET: item, Layout.UNALIGNED: 1}.get(layout, 0)
    order = "F" if layout is Layout.TRANSPOSED else "C"
    array: Array = storage[start : start + size].view(contents.dtype).reshape(shape, order=order)  # type: ignore[call-overload]
    if contents.ndim and layout is Layout.PADDED:
        array = array[..., :-_ROW_PADDING]
    elif contents.ndim and layout is Layout.STRIDED:
        array = array[..., ::2]
    elif contents.ndim and layout is Layout.REVERSED:
        array = np.flip(array)
    array[...] = contents
    return Placed(array, storage)


def laid_out(contents: Array, layout: str) -> Array:
    """A copy of `contents` in one of the layouts that `check` tries, such as "strided" or "reversed"."""
    return place(contents, Layout(layout)).array
