"""The reads and writes in a block's body, as it is written."""

from dataclasses import dataclass, replace
from functools import lru_cache

from kscript.analysis.sites import CACHE_SIZE
from kscript.arith.convert import is_pure, to_poly
from kscript.errors import Span
from kscript.ir.build import conjuncts, negate
from kscript.ir.nodes import (
    Allocate,
    Body,
    Buffer,
    Checked,
    Expr,
    For,
    If,
    Load,
    Prefetch,
    Reduce,
    Select,
    Stmt,
    Store,
    While,
)
from kscript.ir.traverse import expressions, jumps, operands


@dataclass(frozen=True, slots=True)
class Place:
    """The block's own loops and conditions on indices around a point. If `certain`, data has no say in reaching it."""

    loops: tuple[For, ...] = ()
    conditions: tuple[Expr, ...] = ()
    certain: bool = True

    def where(self, condition: Expr) -> "Place":
        terms = conjuncts(condition)
        pure = tuple(filter(is_pure, terms))
        return Place(self.loops, self.conditions + pure, self.certain and len(pure) == len(terms))

    def includes(self, other: "Place") -> bool:
        same_start = other.conditions[: len(self.conditions)] == self.conditions
        return self.loops == other.loops and same_start and self.certain >= other.certain


@dataclass(frozen=True, slots=True, eq=False)
class Touch:
    """One mention of a cell. A `Reduce` reads and writes; a prefetch does neither.

    For a buffer that the block allocates, `private_depth` is the number of the block's loops around the allocation.
    """

    buffer: Buffer
    indices: tuple[Expr, ...]
    place: Place
    reads: bool
    writes: bool
    update: Reduce | None
    private_depth: int | None
    span: Span | None


def unchecked(index: Expr) -> Expr:
    """A check that never counts from the end leaves an index as it is."""
    return index.value if isinstance(index, Checked) and not index.from_end and is_pure(index.value) else index


class _Collector:
    def __init__(self) -> None:
        self.found: dict[object, Touch] = {}
        self._private: dict[Buffer, int] = {}
        self._visited: dict[Expr, list[Place]] = {}

    def _add(self, cell: Load | Store | Prefetch, place: Place, update: Reduce | None = None) -> None:
        reads, writes = isinstance(cell, Load), isinstance(cell, Store) or update is not None
        span = None if isinstance(cell, Prefetch) else cell.span
        key = (cell.buffer, tuple(map(to_poly, cell.indices)), place, reads, writes, update)
        private_depth = self._private.get(cell.buffer)
        self.found.setdefault(key, Touch(cell.buffer, cell.indices, place, reads, writes, update, private_depth, span))

    def _expression(self, expr: Expr, place: Place) -> None:
        inner = operands(expr)
        if not inner and not isinstance(expr, Load):
            return
        earlier = self._visited.setdefault(expr, [])
        if any(other.includes(place) for other in earlier):
            return
        earlier.append(place)
        if isinstance(expr, Select):
            self._expression(expr.condition, place)
            self._expression(expr.then, place.where(expr.condition))
            self._expression(expr.otherwise, place.where(negate(expr.condition)))
            return
        for operand in inner:
            self._expression(operand, place)
        if isinstance(expr, Load):
            self._add(expr, place)

    def body(self, body: Body, place: Place) -> None:
        for stmt in body:
            self._statement(stmt, place)

    def _statement(self, stmt: Stmt, place: Place) -> None:
        own = expressions(stmt)
        if isinstance(stmt, Reduce):
            own = (*(index for cell in stmt.cells for index in cell.indices), *stmt.values)
        for expr in stmt.buffer.shape if isinstance(stmt, Allocate) else own:
            self._expression(expr, place)
        match stmt:
            case Store() | Prefetch():
                self._add(stmt, place)
            case Reduce():
                for cell in stmt.cells:
                    self._add(cell, place, stmt)
            case If():
                self.body(stmt.then, place.where(stmt.condition))
                self.body(stmt.otherwise, place.where(negate(stmt.condition)))
            case For():
                certain = place.certain and is_pure(stmt.start, stmt.stop) and not jumps(stmt.body)
                self.body(stmt.body, Place((*place.loops, stmt), place.conditions, certain))
            case While():
                self.body(stmt.body, replace(place.where(stmt.condition), certain=False))
            case Allocate():
                self._private[stmt.buffer] = len(place.loops)
                self.body(stmt.body, place)


@lru_cache(CACHE_SIZE)
def touches(body: Body) -> tuple[Touch, ...]:
    """In order of execution, without repeats."""
    collector = _Collector()
    collector.body(body, Place())
    return tuple(collector.found.values())
