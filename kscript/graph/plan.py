"""A graph compiled for one shape of its inputs: kernels, and where their operands lie. Running it takes no compiler."""

import hashlib
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kscript.ir.dtypes import DTYPES
from kscript.runtime.arguments import Array
from kscript.runtime.arrays import empty

if TYPE_CHECKING:
    from kscript.driver.compiled import Compiled

ALIGNMENT = 64

_in_memory: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def numpy(self) -> np.dtype[Any]:
        return DTYPES[self.dtype].numpy

    @property
    def item_bytes(self) -> int:
        return DTYPES[self.dtype].bytes

    @property
    def total_bytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes


class Operand(NamedTuple):
    """Dense memory in one of a plan's blocks, which are its inputs, its outputs, its arena and then its constants."""

    block: int
    offset: int
    spec: Spec


class Launch(NamedTuple):
    """`label` names the layer."""

    kernel: int
    operands: tuple[Operand, ...]
    label: str


@dataclass(frozen=True, eq=False)
class Plan:
    """It serves only calls whose inputs have the bytes in `pins`. `constants` are bytes too, by their digests."""

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    pins: Mapping[int, bytes]
    arena_bytes: int
    constants: Mapping[str, Array]
    kernels: "tuple[Compiled, ...]"
    launches: tuple[Launch, ...]


def padded(size: int) -> int:
    return size + -size % ALIGNMENT


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest_of(data: Array) -> str:
    return hashlib.sha256(data.data).hexdigest()


def place_constants(sizes: Mapping[str, int], fill: Callable[[str, Array], object]) -> dict[str, Array]:
    """Memory for each digest. Plans share what they have in common, and the rest lies in one block, in order."""
    held = {digest: array for digest in sizes if (array := _in_memory.get(digest)) is not None}
    new = [digest for digest in sizes if digest not in held]
    offsets = list(accumulate((padded(sizes[digest]) for digest in new), initial=0))
    block = np.asarray(empty(offsets[-1], "uint8"))
    for digest, offset in zip(new, offsets, strict=False):
        held[digest] = block[offset : offset + sizes[digest]]
        fill(digest, held[digest])
        _in_memory[digest] = held[digest]
    return {digest: held[digest] for digest in sizes}


def arena_offsets(lives: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """An offset for each (first step, last step, bytes), and the total. Values that never meet share memory."""
    offsets: dict[int, int] = {}
    for index in sorted(range(len(lives)), key=lambda index: -lives[index][2]):
        first, last, size = lives[index]
        neighbours = sorted(
            (at, lives[n][2]) for n, at in offsets.items() if lives[n][0] <= last and first <= lives[n][1]
        )
        offset = 0
        for start, length in neighbours:
            if offset + size <= start:
                break
            offset = max(offset, padded(start + length))
        offsets[index] = offset
    total = max((offset + lives[index][2] for index, offset in offsets.items()), default=0)
    return [offsets[index] for index in range(len(lives))], total
