"""Settles how each marked loop runs on a CPU, and brings those of a constant length to the form `range(n)`."""

from dataclasses import replace

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, is_const
from kscript.ir.nodes import Allocate, Binary, Body, Const, For, LoopKind, Stmt, Var
from kscript.ir.traverse import find, has_fixed_shape, jumps, map_bodies, substitute, variables
from kscript.lower.costs import constant_bound, is_tile, register_lanes
from kscript.lower.guards import guard_of, trim, trim_to_inner_guards, under
from kscript.lower.memory import whole_registers
from kscript.lower.queries import calls_out, extent_of, is_spelled_out, repeats
from kscript.lower.scopes import Scope, descend
from kscript.target import Target


def why_scalar(loop: For) -> str | None:
    """The reason, if there is one, that a vectorized loop cannot be vector code."""
    for inner in find(For, loop.body):
        if inner.kind is LoopKind.VECTORIZED and why_scalar(inner) is None:
            return f"the loop {inner.name} inside it is vectorized instead"
    for allocation in find(Allocate, loop.body):
        if not has_fixed_shape(allocation.buffer):
            return f"the shape of {allocation.buffer.name} changes as the kernel runs"
    if calls_out(loop.body):
        return "it uses a list or a dict"
    return None


def settle_kinds(body: Body, outer: frozenset[LoopKind] = frozenset()) -> Body:
    """Afterwards no loop is bound to a thread, and neither parallel nor vectorized loops nest."""

    def settle(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return map_bodies(stmt, lambda inner: settle_kinds(inner, outer))
        kind = _kind(stmt)
        if kind is LoopKind.PARALLEL and not outer.isdisjoint((LoopKind.PARALLEL, LoopKind.VECTORIZED)):
            kind = LoopKind.SERIAL
        loop = _with_inner_threads(stmt) if kind is LoopKind.PARALLEL else stmt
        return replace(loop, kind=kind, thread_axis="", body=settle_kinds(loop.body, outer | {kind}))

    return tuple(map(settle, body))


def _kind(loop: For) -> LoopKind:
    if loop.kind is LoopKind.THREAD:
        return LoopKind.PARALLEL if loop.thread_axis.startswith("blockIdx") else LoopKind.SERIAL
    return LoopKind.SERIAL if loop.kind is LoopKind.VECTORIZED and why_scalar(loop) else loop.kind


def _with_inner_threads(loop: For) -> For:
    """Parallel loops directly inside one another run as one, unless a division would outweigh an iteration."""
    match loop.body:
        case (For() as inner,) if _kind(inner) is LoopKind.PARALLEL and repeats(inner.body) and not jumps(inner.body):
            rows, columns = (to_poly(each.stop) - to_poly(each.start) for each in (loop, inner))
            if not (rows.has_data or columns.has_data) and loop.var not in variables(inner.start, inner.stop):
                both, width = Var(f"{loop.name}_{inner.name}"), Binary("max", to_expr(columns), ZERO)
                row = to_expr(to_poly(Binary("add", loop.start, Binary("floordiv", both, width))))
                column = to_expr(to_poly(Binary("add", inner.start, Binary("mod", both, width))))
                body = substitute(inner.body, {loop.var: row, inner.var: column})
                stop = Binary("mul", to_expr(rows), width)
                return _with_inner_threads(replace(loop, var=both, start=ZERO, stop=stop, body=body))
    return loop


def shape_loops(body: Body, scope: Scope, target: Target) -> Body:
    """A tile's loop keeps its guard and covers whole registers. Any other loop takes its guard into its bounds."""

    def shape(stmt: Stmt) -> Stmt:
        if not isinstance(stmt, For):
            return stmt
        if stmt.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED) and is_tile(
            tile := _from_zero(stmt, scope, target), target
        ):
            return tile
        loop = replace(stmt, kind=LoopKind.SERIAL) if stmt.kind is LoopKind.UNROLLED else stmt
        return trim_to_inner_guards(trim(loop, scope), scope)

    return tuple(descend(shape(stmt), scope, lambda inner, within: shape_loops(inner, within, target)) for stmt in body)


def _from_zero(loop: For, scope: Scope, target: Target) -> For:
    """The loop over `range(n)` under a guard, if its length has a constant bound."""
    start, stop = scope.exact(loop.start), scope.exact(loop.stop)
    if start is None or stop is None or (count := constant_bound(stop - start)) is None or count < 1:
        return loop
    if loop.kind is LoopKind.VECTORIZED:
        count = whole_registers(count, register_lanes(loop.body, target))
    if is_spelled_out(loop) and is_const(loop.start, 0) and extent_of(loop) == count:
        return loop
    body = substitute(loop.body, {loop.var: to_expr(start + Poly.of(loop.var))}) if start.terms else loop.body
    facts, body = guard_of(body, scope)
    in_range = [] if extent_of(loop) == count else [stop - start - Poly.of(loop.var) - 1]
    return replace(loop, start=ZERO, stop=Const(count), body=under([*in_range, *facts], body))
