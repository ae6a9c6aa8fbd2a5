"""Reductions. Each is a formula like any other, so it may be scaled, added to or reduced again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from kscript.errors import KernelError
from kscript.ir import promotion
from kscript.ir.build import TRUE, number
from kscript.ir.dtypes import BOOL, INT64, DType
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Expr, Load, Var
from kscript.ir.promotion import Value
from kscript.ir.reducers import REDUCERS
from kscript.ir.scalars import as_dtype
from kscript.te.formula import Formula, Operand, call, const, if_then_else, integer, origins_of

_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class ReduceAxis(Formula):
    """An index that a reduction runs over, as `reduce_axis` gives it."""

    __slots__ = ("start", "stop", "var")

    def __init__(self, name: str, start: Operand, stop: Operand) -> None:
        self.var = Var(identifier(name))
        (self.start, first), (self.stop, second) = integer(start, "a bound"), integer(stop, "a bound")
        super().__init__(Value(self.var, weak=True), {**first, **second})


Axes: TypeAlias = ReduceAxis | Sequence[ReduceAxis]


@dataclass(frozen=True, slots=True, eq=False)
class Reduction:
    """`cells` start as `initial`, and take `values` at each point of `axes` where `condition` holds."""

    reducer: str
    cells: tuple[Buffer, ...]
    initial: tuple[Expr, ...]
    values: tuple[Expr, ...]
    axes: tuple[ReduceAxis, ...]
    condition: Expr
    origins: Mapping[Buffer, object]


def reduce_axis(bounds: tuple[Operand, Operand], name: str = "k") -> ReduceAxis:
    """An index that a reduction runs over, from `bounds[0]` up to `bounds[1]`."""
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise KernelError(f"a reduction axis takes its bounds as (start, stop), such as (0, {bounds})")
    return ReduceAxis(name, *bounds)


def _axes(axis: Axes) -> tuple[ReduceAxis, ...]:
    axes = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    found = {each.var: each for each in axes if isinstance(each, ReduceAxis)}
    if len(found) != len(axes):
        raise KernelError(f"a reduction runs over distinct axes from te.reduce_axis, not over {axis!r}")
    return tuple(found.values())


def _reduce(
    reducer: str, terms: Sequence[Formula], initial: Sequence[Formula], axis: Axes, where: Operand | None
) -> list[Formula]:
    axes, condition = _axes(axis), Formula(Value(TRUE)) if where is None else const(where)
    cells = tuple(Buffer(f"{reducer}_total", term.dtype, (), "local") for term in terms)
    reduction = Reduction(
        _ON_BOOLS.get(reducer, reducer) if terms[0].dtype is BOOL else reducer,
        cells,
        tuple(promotion.coerce(first.value, cell.dtype) for first, cell in zip(initial, cells, strict=True)),
        tuple(promotion.concrete(term.value) for term in terms),
        axes,
        promotion.truth(condition.value).expr,
        origins_of(*terms, *initial, *axes, condition),
    )
    return [Formula(Value(Load(cell, ())), {cell: reduction}) for cell in cells]


def _identity(reducer: str, dtype: DType) -> Formula:
    return Formula(Value(number(0, dtype) if reducer == "add" else REDUCERS[reducer].identity([dtype])[0]))


def _plain(reducer: str, term: Formula, axis: Axes, where: Operand | None, init: Operand | None) -> Formula:
    return _reduce(reducer, [term], [_identity(reducer, term.dtype) if init is None else const(init)], axis, where)[0]


def _widened(expr: Operand, dtype: object) -> Formula:
    term = const(expr)
    if dtype is not None:
        return term.astype(as_dtype(dtype))
    if promotion.may_wrap_a_product(term.value.expr):
        raise KernelError(
            f"the product in {term} is computed in {term.dtype}, so it wraps before it is added to the wider total",
            hint='Cast its factors first, as in A[i, k].astype("int32").',
        )
    return term.astype(INT64) if not term.dtype.is_float and term.dtype.bits < 32 else term


def sum(
    expr: Operand, axis: Axes, where: Operand | None = None, init: Operand | None = None, dtype: object = None
) -> Formula:
    """The sum over `axis`, in the type of `expr`; bools and 8- and 16-bit integers sum in int64."""
    return _plain("add", _widened(expr, dtype), axis, where, init)


def prod(
    expr: Operand, axis: Axes, where: Operand | None = None, init: Operand | None = None, dtype: object = None
) -> Formula:
    """The product over `axis`, typed like `sum`."""
    return _plain("mul", _widened(expr, dtype), axis, where, init)


def max(expr: Operand, axis: Axes, where: Operand | None = None, init: Operand | None = None) -> Formula:
    """The largest value over `axis`, or NaN if any is NaN. Over nothing it is the type's lowest."""
    return _plain("max", const(expr), axis, where, init)


def min(expr: Operand, axis: Axes, where: Operand | None = None, init: Operand | None = None) -> Formula:
    """The smallest value over `axis`, or NaN if any is NaN. Over nothing it is the type's highest."""
    return _plain("min", const(expr), axis, where, init)


def any(expr: Operand, axis: Axes) -> Formula:
    """Whether `expr` is true anywhere on `axis`."""
    return max(const(expr, BOOL), axis)


def all(expr: Operand, axis: Axes) -> Formula:
    """Whether `expr` is true everywhere on `axis`."""
    return min(const(expr, BOOL), axis)


def _positions(axis: Axes) -> tuple[Formula, Formula]:
    """The first position and the current one: the index itself on one axis, and its row-major rank on several."""
    axes = _axes(axis)
    starts = [Formula(Value(each.start, weak=True)) for each in axes]
    stops = [Formula(Value(each.stop, weak=True)) for each in axes]
    if len(axes) == 1:
        return starts[0], axes[0]
    rank = const(0)
    for each, start, stop in zip(axes, starts, stops, strict=True):
        rank = rank * (stop - start) + (each - start)
    return const(0), rank


def _best(reducer: Literal["greatest", "least"], expr: Operand, axis: Axes) -> tuple[Formula, Formula]:
    term = const(expr)
    term = term.astype("uint8") if term.dtype is BOOL else term
    first, current = _positions(axis)
    value, index = _reduce(reducer, [term, current], [_identity(reducer, term.dtype), first], axis, None)
    return value.astype(const(expr).dtype), index


def greatest(expr: Operand, axis: Axes) -> tuple[Formula, Formula]:
    """The largest value over `axis` that is not NaN, and the first index that has it."""
    return _best("greatest", expr, axis)


def least(expr: Operand, axis: Axes) -> tuple[Formula, Formula]:
    """The smallest value over `axis` that is not NaN, and the first index that has it."""
    return _best("least", expr, axis)


def _place_of(reducer: Literal["greatest", "least"], expr: Operand, axis: Axes) -> Formula:
    """NaN counts as the best infinity. Only if that wins does a second pass have to tell the two apart."""
    if not const(expr).dtype.is_float:
        return _best(reducer, expr, axis)[1]
    is_nan, infinity = call("isnan", expr), math.inf if reducer == "greatest" else -math.inf
    value, index = _best(reducer, if_then_else(is_nan, infinity, expr), axis)
    first_nan = min(if_then_else(is_nan, _positions(axis)[1], INT64.highest), axis)
    return if_then_else(value != infinity, index, if_then_else(first_nan < INT64.highest, first_nan, index))


def argmax(expr: Operand, axis: Axes) -> Formula:
    """As `np.argmax`: the first index of the largest value, or of the first NaN."""
    return _place_of("greatest", expr, axis)


def argmin(expr: Operand, axis: Axes) -> Formula:
    """As `np.argmin`: the first index of the smallest value, or of the first NaN."""
    return _place_of("least", expr, axis)
