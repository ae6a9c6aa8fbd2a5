"""A loop that does nothing until a test ends it first skips, in vectors, the iterations in which the test fails."""

from dataclasses import replace

from kscript.arith.convert import to_expr
from kscript.arith.poly import Poly
from kscript.ir.build import FALSE, TRUE, ZERO
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.nodes import Allocate, Body, Buffer, Checked, Const, For, If, Jump, Load, LoopKind, Stmt, Store, Var
from kscript.ir.traverse import all_expressions, bottom_up, rewrite_expressions, substitute
from kscript.lower.costs import register_lanes
from kscript.lower.flatten import step_of
from kscript.lower.guards import Limits, under
from kscript.lower.kinds import why_scalar
from kscript.lower.queries import extent_of, is_regular, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_REGISTERS_AT_ONCE = 2


def skip_ahead(body: Body, scope: Scope, target: Target) -> Body:
    def search(loop: For, scope: Scope) -> Stmt:
        if loop.kind is not LoopKind.SERIAL or scope.vector_loop or scope.gap(loop.stop, loop.start) is None:
            return loop
        found = Buffer("found", BOOL, (), "local")
        test = _test_alone(loop.body, Store(found, (), TRUE), set())
        return _with_scan(loop, test, found, scope, target) if test else loop

    return rewrite_loops(body, scope, search)


def _test_alone(body: Body, report: Store, own: set[Buffer]) -> Body | None:
    """`body` with `report` in place of what it does on leaving its loop, if that is all that it does."""
    if not body or not all(isinstance(stmt, Store) and stmt.buffer in own for stmt in body[:-1]):
        return None
    match body[-1]:
        case Allocate(buffer, inner) if not buffer.shape and (test := _test_alone(inner, report, own | {buffer})):
            return *body[:-1], Allocate(buffer, test)
        case If(condition, (*_, Jump("break")), ()):
            return *body[:-1], If(condition, (report,))
    return None


def _with_scan(loop: For, test: Body, found: Buffer, scope: Scope, target: Target) -> Stmt:
    inner, facts = scope.inside(loop), list[Poly]()
    for check in (expr for expr in all_expressions(test) if isinstance(expr, Checked)):
        index, size = inner.exact(check.value), inner.exact(check.size)
        if index is None or size is None:
            return loop
        facts += [index, size - 1 - index]
    test = rewrite_expressions(test, bottom_up(lambda expr: expr.value if isinstance(expr, Checked) else expr))
    limits, lanes = Limits.on(loop.var, facts), _REGISTERS_AT_ONCE * register_lanes(test, target)
    steps = {step_of(use.cell, loop.var, inner) for use in uses(test)}
    if 1 not in steps or not steps <= {0, 1, -1} or any(loop.var in fact.variables for fact in limits.others):
        return loop
    if not is_regular(test) or why_scalar(replace(loop, body=test)) or extent_of(loop) in range(2 * lanes):
        return loop
    start, stop = scope.exact(loop.start), scope.exact(limits.narrow(loop.start, loop.stop, scope)[1])
    if start is None or stop is None:
        return loop
    resume, step, lane = Buffer("resume", INT64, (), "local"), Var(f"{loop.name}_scan"), Var(f"{loop.name}_lane")
    first = start + Poly.of(step) * lanes
    vector = substitute(test, {loop.var: to_expr(first + Poly.of(lane))})
    stretch = (
        Store(found, (), FALSE),
        For(lane, ZERO, Const(lanes), vector, LoopKind.VECTORIZED),
        If(Load(found, ()), (Jump("break"),)),
        Store(resume, (), to_expr(first + lanes)),
    )
    scan = For(step, ZERO, to_expr((stop - start) // lanes), (Allocate(found, stretch),))
    scan_if_safe = under([*limits.others, *(start - least for least in limits.starts)], (scan,))
    return Allocate(resume, (Store(resume, (), loop.start), *scan_if_safe, replace(loop, start=Load(resume, ()))))
