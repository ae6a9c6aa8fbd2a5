"""The updates that may be reordered: each has an identity and a commutative, associative way to combine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kscript.ir.build import cast, number
from kscript.ir.dtypes import DType
from kscript.ir.nodes import Binary, BinaryOp, Call, Compare, CompareOp, Const, Expr, Reduce, Select

Values = Sequence[Expr]


@dataclass(frozen=True, slots=True)
class Reducer:
    """`op` is set where the update is a single `Binary`."""

    identity: Callable[[Sequence[DType]], tuple[Const, ...]]
    combine: Callable[[Values, Values], tuple[Expr, ...]]
    op: BinaryOp | None = None


def _operator(op: BinaryOp, identity: Callable[[DType], int | float]) -> Reducer:
    return Reducer(
        lambda dtypes: (number(identity(dtypes[0]), dtypes[0]),),
        lambda cells, values: (Binary(op, cells[0], values[0]),),
        op,
    )


def _extreme(beats: CompareOp) -> Reducer:
    """`if value > best: best = value`, which skips NaN. With a second cell it keeps the lowest index of the best."""

    def identity(dtypes: Sequence[DType]) -> tuple[Const, ...]:
        worst = dtypes[0].lowest if beats == "gt" else dtypes[0].highest
        return (number(worst, dtypes[0]), *(number(dtype.highest, dtype) for dtype in dtypes[1:]))

    def combine(cells: Values, values: Values) -> tuple[Expr, ...]:
        wins: Expr = Compare(beats, values[0], cells[0])
        if len(cells) == 2:
            tie = Binary("and", Compare("eq", values[0], cells[0]), Compare("lt", values[1], cells[1]))
            wins = Binary("or", wins, tie)
        return tuple(Select(wins, value, cell) for cell, value in zip(cells, values, strict=True))

    return Reducer(identity, combine)


REDUCERS = {
    "add": _operator("add", lambda dtype: -0.0),  # 0.0 would turn a sum of negative zeros positive
    "mul": _operator("mul", lambda dtype: 1),
    "min": _operator("min", lambda dtype: dtype.highest),
    "max": _operator("max", lambda dtype: dtype.lowest),
    "and": _operator("and", lambda dtype: -1 if dtype.kind == "int" else dtype.highest),
    "or": _operator("or", lambda dtype: 0),
    "xor": _operator("xor", lambda dtype: 0),
    "greatest": _extreme("gt"),
    "least": _extreme("lt"),
}


def updated_cells(update: Reduce, current: Values) -> tuple[Expr, ...]:
    """What `update` stores, given what its cells hold. All are computed before any is stored."""
    wide = [cast(cell, value.dtype) for cell, value in zip(current, update.values, strict=True)]
    match update.values:
        case (Binary("mul", left, right) as product,) if update.reducer == "add" and product.dtype.is_float:
            combined: Values = (Call("muladd", (left, right, wide[0]), product.dtype),)
        case _:
            combined = REDUCERS[update.reducer].combine(wide, update.values)
    return tuple(cast(value, cell.dtype) for value, cell in zip(combined, update.cells, strict=True))
