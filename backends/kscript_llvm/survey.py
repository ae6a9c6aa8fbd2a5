"""What the emitter needs to know about a whole program before it starts."""

from collections.abc import Iterator

from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Buffer,
    Checked,
    Const,
    Expr,
    For,
    LoopKind,
    Reduce,
    Stmt,
    Store,
    While,
)
from kscript.ir.traverse import bodies, find, read_buffers, subexpressions

_UNKNOWN_TRIPS = 256
_SCATTER_WEIGHT = 1024  # it runs over the data, and the vector loops beside it over a table
_LEAST_HOT_RUNS = 128  # of a statement; fewer are never worth the optimiser's time


def widest_vector(body: Body) -> int:
    return max([_trips(loop.stop) for loop in find(For, body) if loop.kind is LoopKind.VECTORIZED], default=1)


def last_user(buffer: Buffer, body: Body) -> Stmt | None:
    """The last statement of `body` that reads the buffer."""
    stmt = next((stmt for stmt in reversed(body) if buffer in read_buffers([stmt])), None)
    return last_user(buffer, stmt.body) if isinstance(stmt, Allocate) else stmt


def streams(body: Body) -> bool:
    return any(store.streaming for store in find(Store, body))


def has_hot_scalar_loop(body: Body) -> bool:
    """Whether some scalar write runs many times, and about as often as any vector write."""
    scalar = vector = 0
    for runs, in_vector in _writes(body, 1, False):
        scalar, vector = (scalar, max(vector, runs)) if in_vector else (max(scalar, runs), vector)
    return scalar >= max(_LEAST_HOT_RUNS, vector // 4)


def _writes(body: Body, runs: int, in_vector: bool) -> Iterator[tuple[int, bool]]:
    """For each write, a guess at how often it runs and whether it is vector code."""
    for stmt in body:
        if isinstance(stmt, (Store, Reduce)):
            is_scatter = isinstance(stmt, Reduce) and not in_vector and _is_checked(stmt.cells[0])
            yield runs * (_SCATTER_WEIGHT if is_scatter else 1), in_vector
        elif isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
            yield from _writes(stmt.body, runs * _trips(stmt.stop), True)
        else:
            trips = _trips(stmt.stop) if isinstance(stmt, For) else _UNKNOWN_TRIPS if isinstance(stmt, While) else 1
            for inner in bodies(stmt):
                yield from _writes(inner, runs * trips, in_vector)


def _is_checked(cell: Expr) -> bool:
    return any(isinstance(expr, Checked) for expr in subexpressions(cell))


def _trips(stop: Expr) -> int:
    match stop:
        case Const(value):
            return int(value)
        case Binary("min", left, right):
            return min(_trips(left), _trips(right))
        case Binary("mod", _, Const(value)):
            return int(value)
    return _UNKNOWN_TRIPS
