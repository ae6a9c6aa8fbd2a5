"""Rough measures of code: how many instructions it takes, how many lanes suit it, and how long it runs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Literal

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Atom, Poly
from kscript.ir.build import cast, is_const
from kscript.ir.dtypes import BOOL, FLOAT64, INT64
from kscript.ir.intrinsics import MATH
from kscript.ir.nodes import (
    Binary,
    Body,
    Call,
    Cast,
    Const,
    Expr,
    For,
    Load,
    LoopKind,
    Stmt,
    Store,
    Var,
    While,
)
from kscript.ir.traverse import all_expressions, bodies, expressions, operands, statements, variables
from kscript.lower.queries import allocated, extent_of, is_spelled_out, repeats, uses
from kscript.lower.scopes import Scope, descend
from kscript.target import Target

_MATH_INSTRUCTIONS = 20
_DIVISION_INSTRUCTIONS = 6
_INSTRUCTIONS_PER_CYCLE = 2
_UNKNOWN_TRIPS = 128  # of a loop whose length depends on data
_LEAST_BYTES = 32
_GATHERED_LANES = 4  # of a sum that waits for its loads, where more would only lengthen a short row's last step
_FEW_INSTRUCTIONS = 12
_MOST_REGISTERS = 4  # for one value


def _values(stmt: Stmt) -> Iterator[Expr]:
    """The statement's operations on data, without those that only work out indices."""
    seen: set[Expr] = set()
    pending = [] if isinstance(stmt, For) else list(expressions(stmt))
    while pending:
        expr = pending.pop()
        if expr in seen or isinstance(expr, (Var, Const)):
            continue
        seen.add(expr)
        if expr.dtype not in (INT64, BOOL) or not is_pure(expr):
            yield expr
            pending += operands(expr)


@lru_cache(4096)
def _measure(stmt: Stmt) -> tuple[int, int]:
    """A statement's own instructions, and the bytes of the widest type that it computes in."""
    count, widest = (1, _computed_bytes(stmt.value)) if isinstance(stmt, Store) else (0, 1)
    for expr in _values(stmt):
        is_math = isinstance(expr, Call) and expr.name in MATH
        is_division = isinstance(expr, Binary) and expr.op in ("div", "floordiv", "mod")
        count += _MATH_INSTRUCTIONS if is_math else _DIVISION_INSTRUCTIONS if is_division else 1
        is_index = expr.dtype is INT64 and not isinstance(expr, (Load, Binary, Cast))
        widest = widest if is_index else max(widest, _computed_bytes(expr))
    return count, widest


def _computed_bytes(expr: Expr) -> int:
    return max(expr.dtype.bytes, 4) if expr.dtype.is_float else expr.dtype.bytes


def register_lanes(body: Body, target: Target) -> int:
    """How many of the widest values in `body` one register holds."""
    return target.vector_bytes // max((_measure(stmt)[1] for stmt in statements(body)), default=1)


def instructions(body: Body, target: Target) -> int:
    """The size of the machine code."""
    total = 0
    for stmt in body:
        inner = sum(instructions(part, target) for part in bodies(stmt))
        total += _measure(stmt)[0] + inner * (copies(stmt, target) if isinstance(stmt, For) else 1)
    return total


def copies(loop: For, target: Target) -> int:
    """How often the loop's body stands in the machine code."""
    if loop.kind is LoopKind.VECTORIZED:
        extent = extent_of(loop) if is_tile(loop, target) else None
        return _MOST_REGISTERS if extent is None else -(-extent // register_lanes(loop.body, target))
    return extent_of(loop) or 0 if is_spelled_out(loop) else 1


def is_tile(loop: For, target: Target) -> bool:
    """Whether the loop is spelled out, and if vectorized, short enough for its floats to fit in the registers."""
    longest = target.vector_registers * target.vector_bytes // 4
    return is_spelled_out(loop) and (loop.kind is LoopKind.UNROLLED or (extent_of(loop) or 0) <= longest)


def least_lanes(body: Body, target: Target) -> int:
    """Enough to outweigh the cost of a loop's own instructions."""
    return register_lanes(body, target) * max(_LEAST_BYTES // target.vector_bytes, 1)


def most_lanes(body: Body, target: Target) -> int:
    """An inner loop's updates wait for each other, unless there are many registers of them."""
    return register_lanes(body, target) * _MOST_REGISTERS * (2 if repeats(body) else 1)


def best_lanes(loop: For, target: Target) -> int:
    """How many iterations of a long loop to do at once."""
    lanes, found = register_lanes(loop.body, target), list(uses(loop.body))
    own = allocated(loop.body)
    chains = 0  # of updates, each of which has to wait for the one before
    for use in found:
        is_shared = loop.var not in use.variables and use.cell.buffer not in own
        if use.writes and (is_shared or not all(map(is_spelled_out, use.loops))):
            tiles = [each for each in use.loops if is_spelled_out(each) and each.var in use.variables]
            chains += reduce(lambda count, each: count * copies(each, target), tiles, 1)
    room = target.vector_registers // 2
    gathers = any(loop.var in variables(*use.cell.indices) and not is_pure(*use.cell.indices) for use in found)
    if chains and gathers and instructions(loop.body, target) <= _FEW_INSTRUCTIONS:
        return _GATHERED_LANES
    if chains:
        return lanes * max([count for count in (2, _MOST_REGISTERS) if count * chains <= room], default=1)
    narrowest = min((use.cell.dtype.bytes for use in found if loop.var in use.variables), default=8)
    has_math = any(isinstance(expr, Call) and expr.name in MATH for expr in all_expressions(loop.body))
    wanted = 2 * lanes if has_math else least_lanes(loop.body, target)  # Long formulas gain from being interleaved.
    return min(max(wanted, target.vector_bytes // narrowest), _MOST_REGISTERS * lanes)


def constant_bound(value: Poly) -> int | None:
    """A number that `value` never exceeds, if its form shows one."""
    for atom in value.factors():
        if isinstance(atom, Atom) and (scale := value.terms.get((atom,))) is not None:
            if atom.kind == ("min" if scale > 0 else "max"):
                bounds = [constant_bound(value + (arg - Poly.of(atom)) * scale) for arg in atom.args]
                return min((bound for bound in bounds if bound is not None), default=None)
    return value.constant


def with_work(body: Body, scope: Scope, target: Target) -> Body:
    """Give each parallel loop the estimate from which a call decides how many threads pay."""

    def visit(stmt: Stmt, scope: Scope) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL:
            return replace(stmt, work=_cycles((stmt,), scope, len(scope.loops), 1, target))
        return descend(stmt, scope, lambda inner, within: with_work(inner, within, target))

    return tuple(visit(stmt, scope) for stmt in body)


def _cycles(body: Body, scope: Scope, depth: int, speedup: int, target: Target) -> Expr:
    """`depth` loops are outside the one that is being estimated."""
    total: Expr = Const(sum(_measure(stmt)[0] for stmt in body) / speedup / _INSTRUCTIONS_PER_CYCLE, FLOAT64)
    for stmt in body:
        inner, faster = scope.below(stmt), speedup
        trips: Expr | None = _UNKNOWN if isinstance(stmt, While) else None
        if isinstance(stmt, For):
            trips = _trips(stmt, scope, depth)
            if stmt.kind is LoopKind.VECTORIZED:
                faster *= register_lanes(stmt.body, target)
            elif stmt.kind is LoopKind.UNROLLED and speedup == 1:
                faster = 3  # The copies share their loads.
        for part in filter(None, bodies(stmt)):
            each = _cycles(part, inner, depth, faster, target)
            total = _folded("add", total, each if trips is None else _folded("mul", trips, each))
    return total


_UNKNOWN = Const(float(_UNKNOWN_TRIPS), FLOAT64)


def _trips(loop: For, scope: Scope, depth: int) -> Expr:
    outer = {each.var for each in scope.loops[:depth]}
    extent = to_poly(loop.stop) - to_poly(loop.start)
    moving = {var for var in extent.variables if var.role == "index"} | {each.var for each in scope.loops}
    longest = extent if extent.is_fixed else scope.context.upper(extent, moving - outer)
    if longest is None:
        return _UNKNOWN
    return cast(to_expr(longest), FLOAT64) if longest.constant is None else Const(float(longest.constant), FLOAT64)


def _folded(op: Literal["add", "mul"], left: Expr, right: Expr) -> Expr:
    if isinstance(left, Const) and isinstance(right, Const):
        return Const(left.value + right.value if op == "add" else left.value * right.value, FLOAT64)
    return right if is_const(left, 0) and op == "add" else Binary(op, left, right)
