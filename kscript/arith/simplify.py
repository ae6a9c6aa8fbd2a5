"""The index simplifier. It never touches data values, whose arithmetic wraps and rounds."""

from functools import lru_cache

from kscript.arith.convert import is_pure, to_condition, to_expr, to_facts, to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Atom, Factor, Poly, combine
from kscript.ir.build import FALSE, TRUE, all_of, any_of, is_const, negate
from kscript.ir.nodes import Compare, Const, Expr, Select, Unary, Var


def simplify(poly: Poly, context: Context) -> Poly:
    """An equal polynomial with the atoms that `context` decides taken out."""
    return _without_decided_atoms(poly, context) if poly.has_atoms else poly


@lru_cache(8192)
def _without_decided_atoms(poly: Poly, context: Context) -> Poly:
    def change(factor: Factor) -> Poly | None:
        if isinstance(factor, Var) or factor.expr is not None or factor.has_data:
            return None
        args = tuple(simplify(arg, context) for arg in factor.args)
        if factor.kind in ("floordiv", "mod"):
            return _divide(args[0], args[1], context)[factor.kind == "mod"]
        test = args[0] if factor.kind == "select" else (args[0] - args[1]) * (1 if factor.kind == "max" else -1)
        if context.proves(test):
            return args[-2]
        return args[-1] if context.proves(-test - (factor.kind == "select")) else combine(factor.kind, args)

    return rejoin(poly.map_factors(change))


def _divide(value: Poly, divisor: Poly, context: Context) -> tuple[Poly, Poly]:
    if not context.proves(divisor - 1):
        return value // divisor, value % divisor
    whole, rest = value.divide(divisor)
    step = divisor.constant
    if step is not None:
        whole, rest = whole + rest.offset // step, rest - rest.offset + rest.offset % step
    for carry in (0, -1):
        left = rest - divisor * carry
        if context.proves(left, divisor - 1 - left):
            return whole + carry, left
    # Low digits that cannot carry leave the quotient alone: (8a + b) // 16 is a // 2 when b is in range(8).
    for unit in sorted({abs(scale) for term, scale in rest.terms.items() if term}, reverse=True):
        if step is not None and unit > 1 and step % unit == 0:
            high, low = rest.divide(Poly.of(unit))
            if low.terms and context.proves(low, -low + (unit - 1)):
                quotient, remainder = _divide(high, Poly.of(step // unit), context)
                return whole + quotient, remainder * unit + low
    return whole + rest // divisor, rest % divisor


def rejoin(poly: Poly) -> Poly:
    """Turn `(a // d) * d + a % d` back into `a`."""
    for factor in dict.fromkeys(poly.factors()):
        if isinstance(factor, Atom) and factor.kind == "mod" and factor.args[1].constant is not None:
            value, divisor = factor.args
            scale, rest = poly.split(factor)
            quotient = value // divisor
            joined = rest + scale * (value - quotient * divisor)
            if _weight(joined) < _weight(poly) - factor.height:
                return rejoin(joined)
    return poly


def _weight(poly: Poly) -> int:
    return sum(factor.height + sum(map(_weight, factor.args)) for factor in poly.factors() if isinstance(factor, Atom))


def simplify_index(expr: Expr, context: Context) -> Expr:
    if isinstance(expr, (Var, Const)):
        return expr
    return to_expr(simplify(to_poly(expr), context))


def simplify_condition(condition: Expr, context: Context) -> Expr:
    """Drop the comparisons of indices that `context` decides."""
    match condition:
        case Compare("ne", left, right) if to_facts(equal := Compare("eq", left, right)) is not None:
            return negate(simplify_condition(equal, context))
        case Compare() if (facts := to_facts(condition)) is not None:
            facts = [simplify(fact, context) for fact in facts]
            open_facts = [fact for fact in facts if not context.proves(fact)]
            if any(context.proves(-fact - 1) for fact in open_facts):
                return FALSE
            return condition if len(open_facts) > 1 else all_of(map(to_condition, open_facts))
        case Unary("not", value):
            return negate(simplify_condition(value, context))
        case Select(test, then, otherwise) if is_const(otherwise, False) or is_const(then, True):
            both = is_const(otherwise, False)
            first = simplify_condition(test, context)
            if is_const(first, not both):
                return first
            second = simplify_condition(then if both else otherwise, context.assuming(first if both else negate(first)))
            if is_const(second, not both) and is_pure(first):
                return FALSE if both else TRUE
            return (all_of if both else any_of)([first, second])
    return condition
