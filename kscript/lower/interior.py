"""Which way the conditions and clamps on indices go in the interior of a loop nest, away from its borders and tails.

These are guesses. A wrong one costs speed and nothing else, because the code tests what it assumes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from kscript.analysis.regions import unclamped
from kscript.arith.poly import Poly
from kscript.ir.dtypes import INT64
from kscript.ir.nodes import Binary, Body, Call, Compare, Expr, For, Let, LoopKind, Stmt, Var
from kscript.ir.traverse import bodies, expressions, subexpressions
from kscript.lower.queries import allocated, bound_by, uses
from kscript.lower.scopes import Scope

_LEAST_PERIODS = 8  # of the border that wraps, in a constant length


@dataclass(frozen=True, slots=True)
class Usual:
    """`fact` is at least 0 in the interior, which there decides a condition or else a clamp."""

    fact: Poly
    is_clamp: bool = False


def usual_facts(stmt: Stmt, scope: Scope) -> Iterator[Usual]:
    """Those of the statement's own expressions."""
    for expr in () if isinstance(stmt, For) else subexpressions(*expressions(stmt)):
        if isinstance(expr, Binary) and expr.op == "mod":
            value, length = scope.exact(expr.left), scope.exact(expr.right)
            if value and length and length.terms and (rest := wrapped_index(value, length, scope)):
                yield from (Usual(rest, is_clamp=True), Usual(length - 1 - rest, is_clamp=True))
        elif isinstance(expr, (Compare, Binary, Call)) and (usual := _usual(expr, scope)):
            yield usual


def wrapped_index(value: Poly, length: Poly, scope: Scope) -> Poly | None:
    """What `value % length` is, if it wraps around only near the ends of its loops, as on a periodic grid."""
    loops = {loop.var for loop in scope.loops}
    period = length.constant
    rest = value - (value.offset + period // 2) // period * period if period else value.divide(length)[1]
    high = scope.context.upper(rest, loops)
    if high is None or not length.is_fixed or rest.variables.isdisjoint(loops):
        return None
    if period is None:
        return rest if (high - length).variables.isdisjoint(length.variables) else None
    return rest if high.constant is not None and _LEAST_PERIODS * abs(high.constant - period) < period else None


def _usual(expr: Expr, scope: Scope) -> Usual | None:
    match expr:
        case Compare("eq" | "ne", left, right) if left.dtype is INT64 and (gap := scope.gap(left, right)):
            holds = _usually_holds(gap, scope)
            return None if holds is None else Usual((gap if holds else -gap) - 1)
        case Compare() if facts := scope.facts(expr):
            holds = _usually_holds(fact := unclamped(facts[0]), scope, on_triangle=True)
            return None if holds is None else Usual(fact if holds else -fact - 1)
        case Binary("min" | "max", left, right) if gap := scope.gap(left, right):
            holds = _usually_holds(gap := unclamped(gap), scope)
            return None if holds is None else Usual(gap if holds else -gap, is_clamp=True)
        case Call("abs", (value,)) if (exact := scope.exact(value)) and _usually_holds(exact, scope):
            return Usual(exact, is_clamp=True)
    return None


def _usually_holds(fact: Poly, scope: Scope, on_triangle: bool | None = None) -> bool | None:
    """Sizes count as large and constants as small. `on_triangle` is the answer where one long loop races another."""
    loops = {loop.var for loop in scope.loops}
    moving = fact.part_with(loops)
    if not moving.terms:
        return None
    middle, long = (fact - moving) * 2, set()  # twice the value halfway through the loops of a constant length
    for term, scale in moving.terms.items():
        part = Poly({term: scale})
        low, high = scope.context.lower(part, loops), scope.context.upper(part, loops)
        if low is not None and high is not None and (ends := (low + high).constant) is not None:
            middle += ends
        else:
            long.add(scale > 0)
    sizes = {scale > 0 for term, scale in middle.terms.items() if term and all(map(_is_size, term))}
    if len(sizes) == 1:
        return sizes.pop()
    if any(var.role == "scalar" for var in middle.variables):
        return True
    return on_triangle if len(long) > 1 else long.pop() if long else middle.offset >= 0


def _is_size(factor: object) -> bool:
    return isinstance(factor, Var) and factor.role == "size"


def throughout(fact: Poly, loop: For, scope: Scope) -> Poly | None:
    """A fact that implies `fact` in every iteration of `loop`, which `scope` is around."""
    if loop.var not in fact.variables:
        return fact
    if scope.exact(loop.start) is None or scope.exact(loop.stop) is None:
        return None
    return scope.inside(loop).context.lower(fact, {loop.var})


def is_window(loop: For, fact: Poly) -> bool:
    """Whether `loop` runs over the taps of a filter, so that most positions have `fact` for all of them."""
    steps = [scale for term, scale in fact.terms.items() if any(v.role == "index" for v in Poly({term: 1}).variables)]
    step = fact.terms.get((loop.var,), 0)
    if not step or sum(other * step >= step * step for other in steps) < 2 or min(map(abs, steps)) < abs(step):
        return False
    own = allocated(loop.body)
    return not any(use.writes and loop.var in use.variables and use.cell.buffer not in own for use in uses(loop.body))


def lifted_facts(body: Body, scope: Scope) -> list[Usual]:
    """The usual facts of `body` that can be tested once, in front of it."""
    found: list[Usual] = []
    for stmt in body:
        found += usual_facts(stmt, scope)
        inner = scope.below(stmt)
        for usual in (each for part in bodies(stmt) for each in lifted_facts(part, inner)):
            fact: Poly | None = usual.fact
            if isinstance(stmt, For) and stmt.var in usual.fact.variables:
                is_short = stmt.kind is LoopKind.UNROLLED or is_window(stmt, usual.fact)
                fact = throughout(usual.fact, stmt, scope) if is_short else None
            found += [Usual(fact, usual.is_clamp)] if fact and fact.variables.isdisjoint(bound_by(stmt)) else []
    bound = {stmt.var for stmt in body if isinstance(stmt, Let)}
    return [usual for usual in dict.fromkeys(found) if usual.fact.variables.isdisjoint(bound)]


def strongest(facts: list[Poly], scope: Scope) -> list[Poly]:
    """The facts that are neither certain, nor impossible, nor implied by another."""
    least: dict[Poly, Poly] = {}
    for fact in facts:
        if fact.constant is None and fact.offset <= least.setdefault(shape := fact - fact.offset, fact).offset:
            least[shape] = fact
    kept: list[Poly] = []
    for fact in least.values():
        if not scope.proves(fact) and not scope.given(kept).proves(-fact - 1):
            kept.append(fact)
    return kept
