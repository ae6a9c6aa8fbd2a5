"""A loop that does nothing until a test ends it or finds a new best skips, in vectors, where the test fails."""

from dataclasses import replace

from kscript.arith.convert import to_condition, to_expr
from kscript.arith.poly import Poly, ceil_div, minimum
from kscript.ir.build import FALSE, TRUE, ZERO
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.nodes import Allocate, Body, Buffer, Checked, Const, For, If, Jump, Load, LoopKind, Stmt, Store, Var
from kscript.ir.traverse import all_expressions, bottom_up, jumps, rewrite_expressions, substitute
from kscript.lower.costs import register_lanes
from kscript.lower.flatten import step_of
from kscript.lower.guards import Limits, under
from kscript.lower.kinds import why_scalar
from kscript.lower.queries import allocated, extent_of, is_regular, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_REGISTERS_AT_ONCE = 2


def skip_ahead(body: Body, scope: Scope, target: Target) -> Body:
    def search(loop: For, scope: Scope) -> Stmt:
        if loop.kind is not LoopKind.SERIAL or scope.vector_loop or scope.gap(loop.stop, loop.start) is None:
            return loop
        found = Buffer("found", BOOL, (), "local")
        test = _test_alone(loop.body, Store(found, (), TRUE), set(), ends=jumps(loop.body))
        if test is None:
            return loop
        return (_with_scan if jumps(loop.body) else _with_skips)(loop, test, found, scope, target)

    return rewrite_loops(body, scope, search)


def _test_alone(body: Body, report: Store, own: set[Buffer], ends: bool) -> Body | None:
    """`body` with `report` in place of what it does when a test holds, if that is all that it does.

    With `ends`, that must be to leave its loop.
    """
    if not body or not all(isinstance(stmt, Store) and stmt.buffer in own for stmt in body[:-1]):
        return None
    match body[-1]:
        case Allocate(buffer, inner) if not buffer.shape and (test := _test_alone(inner, report, own | {buffer}, ends)):
            return *body[:-1], Allocate(buffer, test)
        case If(condition, then, otherwise) if then and (not ends or _is_break(then[-1])):
            rest = otherwise and _test_alone(otherwise, report, own, ends)
            return None if rest is None else (*body[:-1], If(condition, (report,), rest))
    return None


def _is_break(stmt: Stmt) -> bool:
    return isinstance(stmt, Jump) and stmt.kind == "break"


def _lanes(loop: For, test: Body, scope: Scope, target: Target) -> int:
    """How many iterations to test at once, or 0 if vectors do not suit the test."""
    steps = {step_of(use.cell, loop.var, scope.inside(loop)) for use in uses(test)}
    lanes = _REGISTERS_AT_ONCE * register_lanes(test, target)
    if 1 not in steps or not steps <= {0, 1, -1} or not is_regular(test) or why_scalar(replace(loop, body=test)):
        return 0
    return 0 if extent_of(loop) in range(2 * lanes) else lanes


def _tested(loop: For, test: Body, found: Buffer, first: Poly, lanes: int) -> Body:
    lane = Var(f"{loop.name}_lane")
    vector = substitute(test, {loop.var: to_expr(first + Poly.of(lane))})
    return Store(found, (), FALSE), For(lane, ZERO, Const(lanes), vector, LoopKind.VECTORIZED)


def _with_skips(loop: For, test: Body, found: Buffer, scope: Scope, target: Target) -> Stmt:
    """A test against a cell that the loop itself changes, such as the best value so far, soon becomes rare."""
    changed = {use.cell.buffer for use in uses(loop.body) if use.writes} - allocated(loop.body)
    is_record = any(use.cell.buffer in changed and loop.var not in use.variables for use in uses(test))
    start, stop = scope.exact(loop.start), scope.exact(loop.stop)
    if not is_record or start is None or stop is None or not (lanes := _lanes(loop, test, scope, target)):
        return loop
    step = Var(f"{loop.name}_scan")
    first = start + Poly.of(step) * lanes
    stretch = (
        If(to_condition(stop - first - lanes), _tested(loop, test, found, first, lanes), (Store(found, (), TRUE),)),
        If(Load(found, ()), (replace(loop, start=to_expr(first), stop=to_expr(minimum(first + lanes, stop))),)),
    )
    return For(step, ZERO, to_expr(ceil_div(stop - start, lanes)), (Allocate(found, stretch),))


def _with_scan(loop: For, test: Body, found: Buffer, scope: Scope, target: Target) -> Stmt:
    inner, facts = scope.inside(loop), list[Poly]()
    for check in (expr for expr in all_expressions(test) if isinstance(expr, Checked)):
        index, size = inner.exact(check.value), inner.exact(check.size)
        if index is None or size is None:
            return loop
        facts += [index, size - 1 - index]
    test = rewrite_expressions(test, bottom_up(lambda expr: expr.value if isinstance(expr, Checked) else expr))
    limits, lanes = Limits.on(loop.var, facts), _lanes(loop, test, scope, target)
    if not lanes or any(loop.var in fact.variables for fact in limits.others):
        return loop
    start, stop = scope.exact(loop.start), scope.exact(limits.narrow(loop.start, loop.stop, scope)[1])
    if start is None or stop is None:
        return loop
    resume, step = Buffer("resume", INT64, (), "local"), Var(f"{loop.name}_scan")
    first = start + Poly.of(step) * lanes
    stretch = (
        *_tested(loop, test, found, first, lanes),
        If(Load(found, ()), (Jump("break"),)),
        Store(resume, (), to_expr(first + lanes)),
    )
    scan = For(step, ZERO, to_expr((stop - start) // lanes), (Allocate(found, stretch),))
    scan_if_safe = under([*limits.others, *(start - least for least in limits.starts)], (scan,))
    return Allocate(resume, (Store(resume, (), loop.start), *scan_if_safe, replace(loop, start=Load(resume, ()))))
