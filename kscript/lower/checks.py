"""Fewer checks of indices: none where the type or form is proof enough, and one before a loop where that will do.

It does for an index that every iteration checks, and that stays put or rises by one.
"""

from collections.abc import Iterator
from dataclasses import replace

from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Poly, combine
from kscript.ir.build import ONE
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Binary,
    Body,
    Cast,
    Checked,
    Compare,
    Expr,
    For,
    If,
    Let,
    Load,
    Select,
    Stmt,
    Var,
)
from kscript.ir.traverse import (
    all_expressions,
    bottom_up,
    bound_inside,
    expressions,
    find,
    jumps,
    map_expressions,
    map_operands,
    operands,
    rewrite_expressions,
    subexpressions,
    substitution,
    variables,
    written_buffers,
)
from kscript.lower.guards import trim
from kscript.lower.queries import calls_out
from kscript.lower.scopes import Scope, descend, rewrite_loops

_DEEPEST_RANGE = 4  # of nested clamps


def hoist_checks(body: Body, scope: Scope) -> Body:
    has_checks = any(isinstance(expr, Checked) for expr in all_expressions(body))
    return rewrite_loops(_without_needless_checks(body, scope), scope, _with_checks_before) if has_checks else body


def _without_needless_checks(body: Body, scope: Scope) -> Body:
    def unchecked(expr: Expr) -> Expr:
        if isinstance(expr, Checked) and (size := scope.exact(expr.size)):
            low, high = _range_of(expr.value, scope)
            return expr.value if low and high and scope.proves(low, size - high - 1) else expr
        return expr

    change = bottom_up(unchecked)
    return tuple(descend(map_expressions(stmt, change), scope, _without_needless_checks) for stmt in body)


def _range_of(index: Expr, scope: Scope, depth: int = 0) -> tuple[Poly | None, Poly | None]:
    """The least and greatest value that a narrow type, a mask, a remainder or a clamp leaves to an index from data."""
    if (exact := scope.exact(index)) or depth > _DEEPEST_RANGE:
        return exact, exact
    match index:
        case Cast(_, value) if not value.dtype.is_float and value.dtype.bits <= 16:
            return Poly.of(int(value.dtype.lowest)), Poly.of(int(value.dtype.highest))
        case Binary("and", _, mask) if (most := scope.exact(mask)) and scope.proves(most):
            return Poly.of(0), most
        case Binary("mod", _, divisor) if (size := scope.exact(divisor)) and scope.proves(size - 1):
            return Poly.of(0), size - 1
        case Binary("min" | "max" as op, left, right):
            lows, highs = zip(*(_range_of(each, scope, depth + 1) for each in (left, right)), strict=True)
            sure, either = (lows, highs) if op == "min" else (highs, lows)
            ends = combine(op, sure) if all(sure) else None, either[0] or either[1]
            return ends if op == "min" else ends[::-1]
    return None, None


def _with_checks_before(loop: For, scope: Scope) -> Stmt | Body:
    if jumps(loop.body) or find(Assert, loop.body) or calls_out(loop.body):
        return loop  # It may end before it reaches a bad index.
    changing = {loop.var, *bound_inside(loop.body), *written_buffers(loop.body)}

    def is_fixed(*roots: Expr) -> bool:
        return changing.isdisjoint(expr.buffer if isinstance(expr, Load) else expr for expr in subexpressions(*roots))

    def rises(check: Checked) -> bool:
        form = None if check.from_end or not is_pure(check.value) else to_poly(check.value).linear_in(loop.var)
        return form is not None and form[0] == 1 and is_fixed(check.size, *variables(check.value) - {loop.var})

    found = list(dict.fromkeys(_certain_checks(trim(loop, scope).body)))
    fixed = [check for check in found if is_fixed(check)]
    rising = [check for check in found if rises(check)]
    if not fixed and not rising:
        return loop
    bounds = [Let(Var(f"{loop.name}_{end}"), bound) for end, bound in (("start", loop.start), ("stop", loop.stop))]
    start, stop = (bound.value if is_pure(bound.value) else bound.var for bound in bounds)
    loop = replace(loop, start=start, stop=stop)
    running = trim(loop, scope)
    inner = set(subexpressions(*(operand for check in fixed for operand in operands(check))))
    lets = [Let(Var("index"), check) for check in fixed if check not in inner]
    values: dict[Expr, Expr] = {let.value: let.var for let in lets} | {check: check.value for check in rising}
    for check in rising:
        first = substitution({loop.var: running.start})(check.value)
        last = Binary("min", substitution({loop.var: Binary("sub", running.stop, ONE)})(check.value), check.size)
        lets += [Let(Var("index"), replace(check, value=value)) for value in (first, last)]

    def unchecked(expr: Expr) -> Expr:
        if expr not in values:
            values[expr] = map_operands(expr, unchecked)
        return values[expr]

    checked: Body = (*lets, replace(loop, body=rewrite_expressions(loop.body, unchecked)))
    before = [bound for bound in bounds if not is_pure(bound.value)]
    return *before, If(Compare("lt", running.start, running.stop), checked)


def _certain_checks(body: Body) -> Iterator[Checked]:
    """Those that every run of `body` makes."""
    for stmt in body:
        if isinstance(stmt, Allocate):
            yield from _certain_checks(stmt.body)
        seen: set[Expr] = set()
        pending = list(expressions(stmt))
        while pending:
            if (expr := pending.pop()) not in seen:
                seen.add(expr)
                pending += (expr.condition,) if isinstance(expr, Select) else operands(expr)
                if isinstance(expr, Checked):
                    yield expr
