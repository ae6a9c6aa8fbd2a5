"""Questions about loops and statements that several passes ask."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from kscript.arith.convert import to_poly
from kscript.ir.intrinsics import INTERNAL, MATH, PRIMITIVES
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Body,
    Buffer,
    Call,
    Checked,
    Const,
    Expr,
    For,
    Jump,
    Let,
    Load,
    LoopKind,
    Prefetch,
    Reduce,
    Stmt,
    Store,
    Unravel,
    Var,
    While,
)
from kscript.ir.traverse import all_expressions, bodies, expressions, statements, subexpressions
from kscript.lower.scopes import Scope

_PURE_CALLS = {*MATH, *PRIMITIVES, *INTERNAL}

# Until `vectorize` has cut a loop into vectors, this stands for the number of the lane that runs an iteration.
LANE = Var("lane")


@dataclass(frozen=True, slots=True)
class Use:
    """An access to `cell` by `stmt`, under `loops`, which are those inside the statement that was asked about."""

    cell: Load
    stmt: Stmt
    writes: bool
    loops: tuple[For, ...] = ()

    @property
    def variables(self) -> frozenset[Var]:
        return index_variables(self.cell)


@lru_cache(4096)
def index_variables(cell: Load) -> frozenset[Var]:
    return frozenset().union(*(to_poly(index).variables for index in cell.indices))


@lru_cache(4096)
def _uses(stmt: Stmt) -> tuple[Use, ...]:
    updated = stmt.cells if isinstance(stmt, Reduce) else ()
    found = [Use(expr, stmt, expr in updated) for expr in subexpressions(*expressions(stmt)) if isinstance(expr, Load)]
    if isinstance(stmt, (Store, Prefetch)):
        found.append(Use(Load(stmt.buffer, stmt.indices), stmt, isinstance(stmt, Store)))
    inner = [use for body in bodies(stmt) for use in uses(body)]
    if isinstance(stmt, For):
        inner = [Use(use.cell, use.stmt, use.writes, (stmt, *use.loops)) for use in inner]
    return (*found, *inner)


def uses(body: Iterable[Stmt]) -> Iterator[Use]:
    """Every access, in the order of the statements. The cell of a `Reduce` counts once, as a write."""
    return (use for stmt in body for use in _uses(stmt))


def allocated(body: Body) -> set[Buffer]:
    return {stmt.buffer for stmt in statements(body) if isinstance(stmt, Allocate)}


def bound_by(stmt: Stmt) -> set[Var]:
    """The variables that the bodies of `stmt` cannot be moved out of, other than a loop's own."""
    lets = {each.var for body in bodies(stmt) for each in body if isinstance(each, Let)}
    return lets | set(stmt.parts) if isinstance(stmt, Unravel) else lets


def extent_of(loop: For) -> int | None:
    return (to_poly(loop.stop) - to_poly(loop.start)).constant


def is_spelled_out(loop: For) -> bool:
    """Whether the loop is unrolled or vectorized between constant bounds."""
    is_counted = isinstance(loop.start, Const) and isinstance(loop.stop, Const)
    return is_counted and loop.kind in (LoopKind.UNROLLED, LoopKind.VECTORIZED)


def repeats(body: Body) -> bool:
    """Whether there is a loop in `body` that stays a loop."""
    return any(isinstance(s, While) or (isinstance(s, For) and not is_spelled_out(s)) for s in statements(body))


def can_raise(*roots: Expr) -> bool:
    return any(
        isinstance(expr, Checked) or (isinstance(expr, Call) and expr.name not in _PURE_CALLS)
        for expr in subexpressions(*roots)
    )


def calls_out(body: Body) -> bool:
    """Whether `body` uses a list or a dict, whose functions may fail and have effects."""
    return any(isinstance(expr, Call) and expr.name not in _PURE_CALLS for expr in all_expressions(body))


def is_regular(body: Body) -> bool:
    """Whether `body` never stops early and has only counted loops."""
    return not any(
        isinstance(stmt, (While, Jump, Assert)) or can_raise(*expressions(stmt)) for stmt in statements(body)
    )


def is_in_range(cell: Load, scope: Scope) -> bool:
    pairs = zip(map(to_poly, cell.indices), map(to_poly, cell.buffer.shape), strict=True)
    return all(scope.proves(index, size - index - 1) for index, size in pairs)


def constant_bytes(buffer: Buffer) -> int | None:
    extents = [int(extent.value) for extent in buffer.shape if isinstance(extent, Const)]
    return prod(extents) * buffer.dtype.bytes if len(extents) == len(buffer.shape) else None
