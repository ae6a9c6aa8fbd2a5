"""Conditions on indices move out to the loop that they depend on, and can then become its bounds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby

from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import all_of, conjuncts
from kscript.ir.nodes import Allocate, Binary, Body, Expr, For, If, Stmt, Unravel, Var
from kscript.ir.traverse import expressions, map_bodies
from kscript.lower.queries import can_raise
from kscript.lower.scopes import Scope
from kscript.lower.simplify import simplify, simplify_expression


def under(facts: Sequence[Poly], body: Body) -> Body:
    """`body`, run only where all of `facts` hold."""
    return (If(all_of(map(to_condition, dict.fromkeys(facts))), body),) if facts and body else body


def guard_of(body: Body, scope: Scope) -> tuple[list[Poly], Body]:
    """The inverse of `under`."""
    match body:
        case (If(condition, then, ()),):
            facts: list[Poly] = []
            rest: list[Expr] = []
            for term in conjuncts(condition):
                if (found := scope.facts(term)) is None or can_raise(*rest):
                    rest.append(term)
                else:
                    facts += found
            if facts:
                return facts, (If(all_of(rest), then),) if rest else then
    return [], body


def hoist_guards(body: Body, scope: Scope) -> Body:
    """Afterwards a loop's guard is one `If` around its whole body, and neighbours with the same guard share it."""
    return under(*_hoisted(body, scope))


def _hoisted(body: Body, scope: Scope) -> tuple[list[Poly], Body]:
    parts = [_hoisted_from(stmt, scope) for stmt in body]
    common = [fact for fact in parts[0][0] if all(fact in facts for facts, _ in parts)] if parts else []
    merged: list[Stmt] = []
    for own, group in groupby(parts, key=lambda part: [fact for fact in part[0] if fact not in common]):
        merged += under(own, tuple(stmt for _, inner in group for stmt in inner))
    return common, tuple(merged)


def _hoisted_from(stmt: Stmt, scope: Scope) -> tuple[list[Poly], Body]:
    if isinstance(stmt, If):
        facts, inner = guard_of((stmt,), scope)
        if facts:
            more, inner = _hoisted(inner, scope)
            return facts + more, inner
    if isinstance(stmt, (For, Unravel, Allocate)) and not can_raise(*expressions(stmt)):
        facts, inner = _hoisted(stmt.body, scope)
        bound = (stmt.var,) if isinstance(stmt, For) else stmt.parts if isinstance(stmt, Unravel) else ()
        own = [fact for fact in facts if not fact.variables.isdisjoint(bound)]
        return [fact for fact in facts if fact not in own], (replace(stmt, body=under(own, inner)),)
    return [], (map_bodies(stmt, lambda body: hoist_guards(body, scope)),)


@dataclass(frozen=True, slots=True)
class Limits:
    """Facts about a variable as values that it is at least and that it is below, and the facts that are neither."""

    starts: list[Poly]
    stops: list[Poly]
    others: list[Poly]

    @staticmethod
    def on(var: Var, facts: Sequence[Poly]) -> "Limits":
        limits = Limits([], [], [])
        for fact in facts:
            scale, rest = fact.linear_in(var) or (Poly.of(0), fact)
            if not (step := scale.constant):
                limits.others.append(fact)
            elif step > 0:
                limits.starts.append(-(rest // step))
            else:
                limits.stops.append(rest // -step + 1)
        return limits

    def narrow(self, start: Expr, stop: Expr, scope: Scope) -> tuple[Expr, Expr]:
        start = reduce(lambda bound, limit: Binary("max", bound, to_expr(limit)), self.starts, start)
        stop = reduce(lambda bound, limit: Binary("min", bound, to_expr(limit)), self.stops, stop)
        return simplify_expression(start, scope), simplify_expression(stop, scope)


def trim(loop: For, scope: Scope) -> For:
    """The loop over only the iterations that its guard lets through, with the same bounds in all lanes."""
    facts, body = guard_of(loop.body, scope)
    by_lane = [fact for fact in facts if scope.vector_loop and scope.vector_loop.var in fact.variables]
    limits = Limits.on(loop.var, [fact for fact in facts if fact not in by_lane])
    if not limits.starts and not limits.stops:
        return loop
    start, stop = limits.narrow(loop.start, loop.stop, scope)
    return replace(loop, start=start, stop=stop, body=under([*limits.others, *by_lane], body))


def trim_to_inner_guards(loop: For, scope: Scope) -> For:
    """Leave out the iterations in which the guards of inner loops let nothing through."""
    stop = to_poly(loop.stop)
    needed, lanes = _needed_by(guard_of(loop.body, scope)[1], scope), scope.vector_loop
    limits = Limits.on(loop.var, [fact for fact in needed if not lanes or lanes.var not in fact.variables])
    if not (stops := [limit for limit in dict.fromkeys(limits.stops) if limit != stop]):
        return loop
    trimmed = replace(loop, stop=Limits([], stops, []).narrow(loop.start, loop.stop, scope)[1])
    return loop if trimmed.stop is loop.stop else replace(trimmed, body=simplify(loop.body, scope.inside(trimmed)))


def _needed_by(body: Body, scope: Scope) -> list[Poly]:
    """Facts without which `body` does nothing."""
    facts, body = guard_of(body, scope)
    each = [_needed_by_one(stmt, scope) for stmt in body]
    return facts + [fact for fact in each[0] if all(fact in other for other in each[1:])] if each else facts


def _needed_by_one(stmt: Stmt, scope: Scope) -> list[Poly]:
    if isinstance(stmt, For) and scope.gap(stmt.stop, stmt.start) is not None:
        forms = (fact.linear_in(stmt.var) for fact in _needed_by(stmt.body, scope))
        start, stop = to_poly(stmt.start), to_poly(stmt.stop)
        sloped = [(slope, form[1]) for form in forms if form and (slope := form[0].constant) is not None]
        return [
            rest + (start if slope <= 0 else stop - 1) * slope
            for slope, rest in sloped
            if slope <= 0 or (stop - start).constant is not None
        ]
    if isinstance(stmt, If):
        return guard_of((stmt,), scope)[0]
    return _needed_by(stmt.body, scope) if isinstance(stmt, Allocate) else []
