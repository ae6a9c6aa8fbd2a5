"""Tensors: those that a kernel is given, and those that a formula defines."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.dtypes import DType
from kscript.ir.indexing import position
from kscript.ir.limits import MAX_RANK
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Const, Expr, Load, Var
from kscript.ir.promotion import Value
from kscript.ir.scalars import as_dtype
from kscript.ir.sizes import SizeExpr
from kscript.ir.traverse import is_fixed
from kscript.te.formula import Formula, Operand, const, integer

Extent: TypeAlias = int | SizeExpr | Formula


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """One nest of loops over `indices`, which sets each of `cells` to its formula.

    A stage that fills a tile of one buffer at a time has a guard for each cell, since a tile may overhang.
    """

    indices: tuple[Var, ...]
    extents: tuple[Expr, ...]
    cells: tuple[Load, ...]
    formulas: tuple[Formula, ...]
    guards: tuple[Expr, ...] = ()

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(cell.buffer for cell in self.cells))


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Tensor:
    """An array that formulas index. `shape` is as it was given. A placeholder has no `stage`."""

    buffer: Buffer
    shape: tuple[Any, ...]
    stage: Stage | None = None

    @property
    def name(self) -> str:
        return self.buffer.name

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Operand | Sequence[Operand]) -> Formula:
        given = indices if isinstance(indices, (tuple, list)) else (indices,)
        if len(given) != self.ndim:
            raise KernelError(f"{self.name} has rank {self.ndim}, but here it gets {len(given)} indices")
        origins: dict[Buffer, object] = {self.buffer: self}
        places = []
        for axis, (index, size) in enumerate(zip(given, self.buffer.shape, strict=True)):
            place, read = integer(index, "an index")
            places.append(position(place, size, f"axis {axis} of {self.name}"))
            origins.update(read)
        return Formula(Value(Load(self.buffer, tuple(places))), origins)

    def __iter__(self) -> Any:
        raise TypeError(f"{self.name} is one tensor, and has no elements until the kernel runs")

    def __repr__(self) -> str:
        return f"Tensor({self.name}: {self.dtype}[{', '.join(map(repr, self.shape))}])"


def _extents(shape: Extent | Sequence[Extent]) -> tuple[tuple[Extent, ...], tuple[Expr, ...]]:
    given = tuple(shape) if isinstance(shape, (tuple, list)) else (shape,)
    if len(given) > MAX_RANK:
        raise KernelError(f"this tensor has {len(given)} axes, and the limit is {MAX_RANK}")
    sizes = tuple(integer(size, "a size")[0] for size in given)
    if any(isinstance(size, Const) and size.value < 0 for size in sizes):
        raise KernelError(f"a size cannot be negative, but the shape is {given}")
    if not is_fixed(*sizes):
        raise KernelError(f"a tensor's shape is made of integers, sizes and scalar parameters, but this is {given}")
    return tuple(int(size) if isinstance(size, np.integer) else size for size in given), sizes


def placeholder(shape: Extent | Sequence[Extent], dtype: object = "float32", name: str = "placeholder") -> Tensor:
    """An array that the kernel is given."""
    given, sizes = _extents(shape)
    return Tensor(Buffer(identifier(name), as_dtype(dtype), sizes), given)


def _index_names(fn: Callable[..., object], rank: int) -> list[str]:
    signature = inspect.signature(fn)
    try:
        bound = signature.bind(*range(rank))
    except TypeError:
        raise KernelError(f"the shape has {rank} axes, so the formula takes {rank} indices, not {signature}") from None
    names = {axis: name for name, axis in bound.arguments.items() if isinstance(axis, int)}
    return [names.get(axis, f"i{axis}") for axis in range(rank)]


def compute(shape: Extent | Sequence[Extent], fn: Callable[..., Any], name: str | Sequence[str] = "compute") -> Any:
    """The tensor whose element at `(i, j, ...)` is `fn(i, j, ...)`. If `fn` gives a tuple, so does this."""
    given, sizes = _extents(shape)
    indices = tuple(map(Var, _index_names(fn, len(sizes))))
    result = fn(*(Formula(Value(index, weak=True)) for index in indices))
    formulas = tuple(map(const, result if isinstance(result, (tuple, list)) else (result,)))
    names = [name] * len(formulas) if isinstance(name, str) else name
    if len(names) != len(formulas):
        raise KernelError(f"the formula gives {len(formulas)} value(s), but there are {len(names)} names")
    buffers = tuple(
        Buffer(identifier(label), promotion.concrete(formula.value).dtype, sizes)
        for label, formula in zip(names, formulas, strict=True)
    )
    stage = Stage(indices, sizes, tuple(Load(buffer, indices) for buffer in buffers), formulas)
    tensors = tuple(Tensor(buffer, given, stage) for buffer in buffers)
    return tensors if isinstance(result, (tuple, list)) else tensors[0]
