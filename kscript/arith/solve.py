"""Recovers variables from indices, digit by digit: `8 * a + b == x` gives `a = x // 8` and `b = x % 8`."""

from collections.abc import Callable, Collection, Iterable, Iterator

from kscript.arith.intervals import Context
from kscript.arith.poly import Atom, Poly
from kscript.ir.nodes import Var

Equation = tuple[Poly, Poly]


def solve(
    equations: Iterable[Equation],
    unknowns: Collection[Var],
    context: Context,
    links: Iterable[Equation] = (),
    tidy: Callable[[Poly], Poly] = lambda poly: poly,
) -> dict[Var, Poly]:
    """The value that each unknown must have if the equations hold, for those that they determine.

    `context` describes the left sides. A variable on a right side is never an unknown, even if it is the same object.
    Both sides of a link are over the unknowns; it is used once its right side is known.
    """
    solved: dict[Var, Poly] = {}
    changed: dict[Var, Poly] = {}
    open_vars = set(unknowns)
    pending, deferred = list(equations), list(links)
    while open_vars:
        ready = [link for link in deferred if open_vars.isdisjoint(link[1].variables)]
        deferred = [link for link in deferred if link not in ready]
        pending += [(left, tidy(right.substitute(changed))) for left, right in ready]
        waiting: list[Equation] = []
        progress = False
        for left, right in pending:
            moving = left.part_with(open_vars)
            if not moving.terms:
                continue
            value = right - (left - moving).substitute(changed)
            if value.has_data:
                continue
            sign = 1 if moving.factor is not None else -1
            if isinstance(var := (moving * sign).factor, Var):
                solved[var] = tidy(value * sign)
                open_vars.remove(var)
                if solved[var].factor is not var:
                    changed[var] = solved[var]
                progress = True
            elif cut := _cut(moving, open_vars, context):
                scale, high, low, base = cut
                value, scale = value - base.substitute(changed), scale.substitute(changed)
                waiting += [(high, tidy(value // scale)), (low - base, tidy(value % scale))]
                progress = True
            else:
                waiting.append((left, right))
        pending = waiting
        if not progress and not _rejoin_one(pending, context, tidy):
            break
    return solved


def _scales(moving: Poly, open_vars: set[Var]) -> Iterator[Poly]:
    for factor in dict.fromkeys(moving.factors()):
        scale = moving.split(factor)[0]
        if open_vars.isdisjoint(scale.variables) and not scale.has_data:
            scale = -scale if max(scale.terms.values()) < 0 else scale
            if scale != 1:
                yield scale


def _cut(moving: Poly, open_vars: set[Var], context: Context) -> tuple[Poly, Poly, Poly, Poly] | None:
    """`(scale, high, low, base)` with `moving == scale * high + low` and `low` in `range(base, base + scale)`."""
    for scale in dict.fromkeys(_scales(moving, open_vars)):
        high, low = moving.divide(scale)
        base = context.lower(low, open_vars)
        if high.terms and base is not None and context.proves(base + scale - 1 - low):
            return scale, high, low, base
    return None


def _rejoin_one(pending: list[Equation], context: Context, tidy: Callable[[Poly], Poly]) -> bool:
    """Replace the equations for `x % d` and `x // d` by one for `x`."""
    for remainder in pending:
        atom = remainder[0].factor
        if isinstance(atom, Atom) and atom.kind == "mod" and atom.args[1].is_fixed:
            value, divisor = atom.args
            for quotient in pending:
                if quotient[0] == value // divisor and context.proves(divisor - 1):
                    pending.remove(remainder)
                    pending.remove(quotient)
                    pending.append((value, tidy(quotient[1] * divisor + remainder[1])))
                    return True
    return False
