"""Arrays as formulas of their indices. Operators compose them, and only `stored` gives one loops and memory."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from itertools import product
from typing import Any, TypeAlias

from kscript import te
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly, ceil_div
from kscript.arith.simplify import simplify_index
from kscript.ir.build import all_of
from kscript.ir.dtypes import DType
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Expr, Load, Var
from kscript.ir.promotion import Value
from kscript.ir.traverse import bottom_up
from kscript.ops.sizes import Dim, Shape, as_dim, as_poly, is_one
from kscript.te import Formula
from kscript.te.reductions import Reduction
from kscript.te.tensor import Stage

Index: TypeAlias = tuple[Poly, ...]
ORIGIN = Poly.of(0)


class Array:
    """`array[index]` is the formula of one element. Equal indices give the very same formula.

    `tile` asks that this many neighbours along each axis be computed together, because they share work. `tensor` is set
    where the array is just a tensor's cells.
    """

    tensor: te.Tensor | None = None

    def __init__(
        self, shape: Iterable[Dim], dtype: DType, element: Callable[[Index], Formula], tile: tuple[int, ...] = ()
    ) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype
        self.tile = tile
        self._element = element
        self._elements: dict[Index, Formula] = {}

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Iterable[Poly]) -> Formula:
        index = tuple(indices)
        if index not in self._elements:
            self._elements[index] = self._element(index)
        return self._elements[index]


class Kind(Enum):
    """How an operator reads its operands."""

    ELEMENTWISE = auto()  # at its own index
    MOVEMENT = auto()  # once, at an index that follows from its own, and computes nothing
    GATHER = auto()  # at an index that comes from data
    PIECEWISE = auto()  # one or another, by its own index
    REDUCTION = auto()  # each element once, into fewer
    WINDOW = auto()  # many elements, which it shares with its neighbours
    TILED = auto()  # as a window, with a `tile`
    CONTRACTION = auto()  # each element many times, in a sum of products


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """Takes arrays by position and attributes by keyword. A `cheap` one costs about as much as a load."""

    name: str
    kind: Kind
    define: Callable[..., Array]
    cheap: bool = False

    def __call__(self, *operands: Any, **attributes: Any) -> Array:
        return self.define(*operands, **attributes)


def operator(kind: Kind, cheap: bool = False) -> Callable[[Callable[..., Array]], Operator]:
    return lambda define: Operator(define.__name__, kind, define, cheap)


def number(index: Poly) -> Formula:
    return Formula(Value(to_expr(index), weak=True))


def scalar(value: Formula) -> Array:
    return Array((), value.dtype, lambda _: value)


def of_tensor(tensor: te.Tensor) -> Array:
    def element(index: Index) -> Formula:
        return Formula(Value(Load(tensor.buffer, tuple(map(to_expr, index)))), {tensor.buffer: tensor})

    array = Array((as_dim(to_poly(size)) for size in tensor.buffer.shape), tensor.dtype, element)
    array.tensor = tensor
    return array


def _buffer(name: str, shape: Shape, dtype: DType) -> Buffer:
    return Buffer(identifier(name), dtype, tuple(to_expr(as_poly(size)) for size in shape))


def placeholder(shape: Shape, dtype: DType, name: str = "x") -> te.Tensor:
    return te.Tensor(_buffer(name, shape, dtype), shape)


def reduce_axes(shape: Iterable[Dim]) -> tuple[list[te.ReduceAxis], list[Poly]]:
    """The axes of a reduction over `shape`, and the index that they make. An axis of 1 needs no loop."""
    axes: list[te.ReduceAxis] = []
    index = []
    for size in shape:
        if not is_one(size):
            axes.append(te.reduce_axis((0, number(as_poly(size))), f"k{len(axes)}"))
        index.append(ORIGIN if is_one(size) else Poly.of(axes[-1].var))
    return axes, index


def _is_sum_of_counts(fact: Poly) -> bool:
    """Sizes and the variables of loops are never negative."""
    counts = (isinstance(factor, Var) and factor.role in ("index", "size") for factor in fact.factors())
    return all(counts) and all(scale > 0 for scale in fact.terms.values())


def if_all(facts: Iterable[Poly], then: Callable[[], Formula], otherwise: Callable[[], Formula]) -> Formula:
    """`then` where no fact is negative. A side that cannot be picked is not built, as its indices may be invalid."""
    undecided = [fact for fact in facts if not _is_sum_of_counts(fact)]
    if any(fact.constant is not None for fact in undecided):
        return otherwise()
    if not undecided:
        return then()
    return te.if_then_else(Formula(Value(all_of(map(to_condition, undecided)))), then(), otherwise())


def _with_simple_indices(context: Context) -> Callable[[Expr], Expr]:
    def rule(expr: Expr) -> Expr:
        if not isinstance(expr, Load) or not expr.indices:
            return expr
        return Load(expr.buffer, tuple(simplify_index(index, context) for index in expr.indices))

    return bottom_up(rule)


def _simplified(formula: Formula, simple: Callable[[Expr], Expr]) -> Formula:
    """The indices in its reductions are simplified too."""
    origins = {
        buffer: replace(origin, values=tuple(map(simple, origin.values))) if isinstance(origin, Reduction) else origin
        for buffer, origin in formula.origins.items()
    }
    return Formula(Value(simple(formula.value.expr), formula.value.weak), origins)


def filled(
    shape: Shape, dtype: DType, element: Callable[[Array, Index], Formula], name: str, tile: Sequence[int] = ()
) -> te.Tensor:
    """A tensor that is filled in row-major order. `element` gets the array itself, and may read its earlier cells."""
    buffer, steps = _buffer(name, shape, dtype), tile or (1,) * len(shape)
    itself = Array(shape, dtype, lambda index: Formula(Value(Load(buffer, tuple(map(to_expr, index))))))
    loops: dict[Var, Poly] = {}
    corner, context = [], Context()
    for axis, (size, step) in enumerate(zip(shape, steps, strict=True)):
        var, count = Var(f"i{axis}"), ceil_div(as_poly(size), step)
        if count != 1:
            loops[var], context = count, context.with_range(var, ORIGIN, count)
        corner.append(Poly.of(var) * step if count != 1 else ORIGIN)

    cells, formulas, guards, simple = [], [], [], _with_simple_indices(context)
    for offsets in product(*map(range, steps)):
        index = tuple(start + offset for start, offset in zip(corner, offsets, strict=True))
        room = [as_poly(size) - 1 - place for size, place in zip(shape, index, strict=True)] if tile else []
        if not any(context.proves(-fact - 1) for fact in room):
            cells.append(Load(buffer, tuple(map(to_expr, index))))
            formulas.append(_simplified(element(itself, index), simple).astype(dtype))
            guards.append(all_of(to_condition(fact) for fact in room if not context.proves(fact)))
    extents = tuple(map(to_expr, loops.values()))
    return te.Tensor(buffer, shape, Stage(tuple(loops), extents, (*cells,), (*formulas,), (*guards,) if tile else ()))


def to_tensor(array: Array, name: str) -> te.Tensor:
    return filled(array.shape, array.dtype, lambda _, index: array[index], name, array.tile)


def stored(array: Array, name: str) -> Array:
    """The same values, computed once into a temporary, which has no axes of length 1."""
    kept = [axis for axis, size in enumerate(array.shape) if not is_one(size)]

    def element(_: Array, at: Index) -> Formula:
        return array[(at[kept.index(axis)] if axis in kept else ORIGIN for axis in range(array.ndim))]

    tile = [array.tile[axis] for axis in kept] if array.tile else ()
    temporary = of_tensor(filled(tuple(array.shape[axis] for axis in kept), array.dtype, element, name, tile))
    return Array(array.shape, array.dtype, lambda at: temporary[(at[axis] for axis in kept)])
