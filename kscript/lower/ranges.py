"""The least and greatest value that integer data can take, from its types and the arithmetic on it."""

from collections.abc import Mapping

from kscript.ir.dtypes import BOOL, DType
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Call,
    Cast,
    Const,
    Expr,
    For,
    Load,
    Reduce,
    Select,
    Stmt,
    Store,
    Unary,
    While,
)
from kscript.ir.traverse import bodies
from kscript.lower.queries import extent_of

Range = tuple[int, int]

_MOST_STEPS = 1000  # statements that are followed one by one
_ROUNDS = 2  # of a longer loop, after which what still grows may be anything


def whole(dtype: DType) -> Range:
    return (0, 1) if dtype is BOOL else (int(dtype.lowest), int(dtype.highest))


def hull(*ranges: Range) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def fits(found: Range, dtype: DType) -> bool:
    return hull(found, whole(dtype)) == whole(dtype)


class Ranges:
    """Of integer expressions, given those of some buffers' cells."""

    def __init__(self, cells: Mapping[Buffer, Range]) -> None:
        self._cells = cells
        self._known: dict[Expr, Range] = {}

    def __call__(self, expr: Expr) -> Range:
        if expr not in self._known:
            found = self._unwrapped(expr)
            self._known[expr] = found if found and fits(found, expr.dtype) else whole(expr.dtype)
        return self._known[expr]

    def _unwrapped(self, expr: Expr) -> Range | None:
        match expr:
            case Const(value):
                return int(value), int(value)
            case Load(buffer):
                return self._cells.get(buffer)
            case Cast(dtype, value) if dtype is not BOOL and not value.dtype.is_float:
                return self(value)
            case Select(_, then, otherwise):
                return hull(self(then), self(otherwise))
            case Unary("neg", value):
                return -self(value)[1], -self(value)[0]
            case Call("abs", (value,)):
                return 0, max(map(abs, self(value)))
            case Binary(op, left, right):
                return _binary(op, self(left), self(right))
        return None


def _binary(op: str, left: Range, right: Range) -> Range | None:
    corners = [(a, b) for a in left for b in right]
    match op:
        case "add" | "sub" | "mul":
            values = [a + b if op == "add" else a - b if op == "sub" else a * b for a, b in corners]
        case "min" | "max":
            values = [min(pair) if op == "min" else max(pair) for pair in corners]
        case "floordiv" if right[0] > 0:
            values = [a // b for a, b in corners]
        case "mod" if right[0] > 0:
            values = [0, right[1] - 1]
        case "shl" | "shr" if right[0] >= 0 and right[1] < 64:
            values = [a << b if op == "shl" else a >> b for a, b in corners]
        case "and" if max(left[0], right[0]) >= 0:
            values = [0, min(high for low, high in (left, right) if low >= 0)]
        case "or" | "xor" if min(left[0], right[0]) >= 0:
            values = [0, (1 << max(left[1], right[1]).bit_length()) - 1]
        case _:
            return None
    return min(values), max(values)


def cell_ranges(body: Body) -> dict[Buffer, Range]:
    """What the cells of the integer temporaries that `body` allocates may ever hold, or be compared with."""
    walk = _Walk()
    walk.body(body)
    return walk.ever


class _Walk:
    """Follows the statements in order. A range covers all cells since their allocation, so branches need no care."""

    def __init__(self) -> None:
        self.ever: dict[Buffer, Range] = {}
        self._now: dict[Buffer, Range] = {}
        self._live: set[Buffer] = set()
        self._steps = 0

    def body(self, body: Body) -> None:
        for stmt in body:
            self._steps += 1
            self._statement(stmt)

    def _hold(self, buffer: Buffer, found: Range | None) -> None:
        found = found if found and fits(found, buffer.dtype) else whole(buffer.dtype)
        for ranges in (self._now, self.ever):
            ranges[buffer] = hull(ranges.get(buffer, found), found)

    def _statement(self, stmt: Stmt) -> None:
        match stmt:
            case Store(buffer, _, value) if buffer in self._live:
                self._hold(buffer, Ranges(self._now)(value))
            case Reduce(reducer, cells, values):
                for cell, value in zip(cells, values, strict=True):
                    if cell.buffer in self._live:
                        ranges = Ranges(self._now)
                        picks = len(cells) == 1 and reducer in ("min", "max", "least", "greatest")
                        self._hold(
                            cell.buffer, ranges(value) if picks else _binary(reducer, ranges(cell), ranges(value))
                        )
            case Allocate(buffer, body) if buffer.dtype.is_integer:
                self._live.add(buffer)
                self.body(body)
                self._live.remove(buffer)
                self._now.pop(buffer, None)
            case For() | While():
                self._loop(stmt)
            case _:
                for body in bodies(stmt):
                    self.body(body)

    def _loop(self, loop: For | While) -> None:
        trips = extent_of(loop) if isinstance(loop, For) else None
        rounds = 0
        while trips is None or rounds < max(trips, 1):
            before = dict(self._now)
            self.body(loop.body)
            rounds += 1
            if not (grown := [buffer for buffer, found in self._now.items() if found != before.get(buffer)]):
                return
            if self._steps > _MOST_STEPS or (trips is None and rounds >= _ROUNDS):
                for buffer in grown:
                    self._hold(buffer, None)
