"""Between IR expressions and polynomials. A *fact* is a polynomial that is known not to be negative."""

from collections.abc import Hashable
from functools import lru_cache, reduce

from kscript.arith.poly import Atom, Factor, Monomial, Poly, combine
from kscript.ir.build import conjuncts
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import Binary, Call, Cast, Checked, Compare, Const, Expr, Load, Select, Unary, Var
from kscript.ir.traverse import operands, subexpressions, variables

_MAX_TERMS = 64  # a product of sums is not multiplied out past this
_MAX_DEGREE = 64
_MAX_FACT_DEGREE = 2  # higher powers in a condition could wrap


@lru_cache(maxsize=8192)
def to_poly(expr: Expr) -> Poly:
    """The value of an int64 expression."""
    match expr:
        case Var():
            return Poly.of(expr)
        case Const(value) if abs(value) <= MAX_INDEX_SCALAR:
            return Poly.of(int(value))
        case Unary("neg", value):
            return -to_poly(value)
        case Binary("add" | "sub" as op, left, right):
            return to_poly(left).plus(to_poly(right), 1 if op == "add" else -1)
        case Binary("mul", left, right):
            first, second = to_poly(left), to_poly(right)
            if len(first.terms) * len(second.terms) <= _MAX_TERMS and _is_modest(result := first * second):
                return result
        case Binary("floordiv" | "mod" | "min" | "max" as kind, left, right):
            args = to_poly(left), to_poly(right)
            if kind in ("min", "max") or not any(map(_may_wrap, args)):
                return combine(kind, args)
        case Binary("shl" | "shr" as shift, left, Const(bits)) if 0 <= bits < 32:
            return to_poly(Binary("mul" if shift == "shl" else "floordiv", left, Const(1 << int(bits))))
        case Call("abs", (value,)):
            return combine("max", (to_poly(value), -to_poly(value)))
        case Select(condition, then, otherwise) if is_pure(expr):
            tests = to_facts(condition)
            if tests is not None and len(tests) == 1:
                return combine("select", (tests[0], to_poly(then), to_poly(otherwise)))
    return Poly.of(_unknown(expr))


def _is_modest(poly: Poly) -> bool:
    return all(len(term) <= _MAX_DEGREE and abs(scale) <= MAX_INDEX_SCALAR for term, scale in poly.terms.items())


def _may_wrap(poly: Poly) -> bool:
    """Hashes and the like, such as `(i * seed) % N`, rely on wrapping before they divide."""
    return poly.has_data or any(
        abs(scale) >= 1 << 24
        or len(term) > _MAX_FACT_DEGREE
        or any(
            (factor.role == "scalar" and len(term) > 1) if isinstance(factor, Var) else factor.kind == "opaque"
            for factor in term
        )
        for term, scale in poly.terms.items()
        if not is_volume(term)
    )


def is_volume(term: Monomial) -> bool:
    """Whether it is a product of sizes. Lowering checks that these fit in 64 bits."""
    return all(
        factor.role == "size"
        if isinstance(factor, Var)
        else factor.expr is None and all(is_volume(inner) for arg in factor.args for inner in arg.terms)
        for factor in term
    )


def is_pure(*exprs: Expr) -> bool:
    """Whether evaluating these reads no memory and cannot raise."""
    return not any(isinstance(node, (Load, Checked)) for node in subexpressions(*exprs))


def structure(expr: Expr) -> Hashable:
    """A key that is equal for expressions which are written alike over the same variables and buffers."""
    numbers: dict[Hashable, int] = {}
    done: dict[Expr, int] = {}

    def number(node: Expr) -> int:
        if node not in done:
            done[node] = numbers.setdefault((_label(node), *map(number, operands(node))), len(numbers))
        return done[node]

    number(expr)
    return tuple(numbers)


def _label(node: Expr) -> Hashable:
    match node:
        case Var():
            return node
        case Const():
            return repr(node.value), node.dtype
        case Load():
            return node.buffer
        case Binary() | Compare() | Unary():
            return node.op
        case Call():
            return node.name, node.dtype
        case Checked():
            return "checked", node.from_end
    return type(node).__name__, node.dtype


def _unknown(expr: Expr) -> Atom:
    mentioned = frozenset(variables(expr))
    if is_pure(expr):
        return Atom("opaque", _limits(expr), expr, structure(expr), mentioned)
    return Atom("data", _limits(expr), expr, expr, mentioned)


def _limits(expr: Expr) -> tuple[Poly, ...]:
    match expr:
        case Checked(_, size):
            return Poly.of(0), to_poly(size) - 1
        case Cast(_, value) if not value.dtype.is_float and value.dtype.bits < 64:
            return Poly.of(int(value.dtype.lowest)), Poly.of(int(value.dtype.highest))
        case Binary("and", _, Const(mask)) | Binary("and", Const(mask), _) if 0 <= mask <= MAX_INDEX_SCALAR:
            return Poly.of(0), Poly.of(int(mask))
        case Binary("mod", _, Const(divisor)) if 0 < divisor <= MAX_INDEX_SCALAR:
            return Poly.of(0), Poly.of(int(divisor) - 1)
        case Binary("mod", _, Var(role="size") as size):
            return Poly.of(0), combine("max", (Poly.of(size) - 1, Poly.of(0)))
    return ()


def to_facts(condition: Expr) -> list[Poly] | None:
    """Facts that all hold exactly when `condition` does, if it is a conjunction of comparisons of indices."""
    facts: list[Poly] = []
    for term in conjuncts(condition):
        match term:
            case Const():
                facts.append(Poly.of(-1))
            case Binary("and", left, right) if term.dtype is BOOL:
                first, second = to_facts(left), to_facts(right)
                if first is None or second is None:
                    return None
                facts += first + second
            case Compare(op, left, right) if left.dtype is INT64 and op != "ne":
                sides = to_poly(left), to_poly(right)
                if not all(map(_is_index, sides)):
                    return None
                gap = sides[0] - sides[1]
                facts += {"ge": [gap], "gt": [gap - 1], "le": [-gap], "lt": [-gap - 1], "eq": [gap, -gap]}[op]
            case _:
                return None
    return facts


def _is_index(poly: Poly) -> bool:
    unbounded = any(isinstance(factor, Atom) and not factor.args for factor in poly.factors())
    return not (poly.has_data or unbounded) and all(len(t) <= _MAX_FACT_DEGREE or is_volume(t) for t in poly.terms)


def to_expr(poly: Poly) -> Expr:
    """Positive terms first, in their order, then the constant. Not for a polynomial that `substitute` made unknown."""
    terms = sorted(poly.terms.items(), key=lambda term: (term[1] < 0, not term[0]))
    if not terms:
        return Const(0)
    result = _term(*terms[0])
    for monomial, scale in terms[1:]:
        result = Binary("add" if scale > 0 else "sub", result, _term(monomial, abs(scale)))
    return result


def _term(monomial: Monomial, scale: int) -> Expr:
    if not monomial:
        return Const(scale)
    factors = [_factor(factor) for factor in sorted(monomial, key=_print_order)]
    result = reduce(lambda left, right: Binary("mul", left, right), factors)
    return result if scale == 1 else Unary("neg", result) if scale == -1 else Binary("mul", result, Const(scale))


def _print_order(factor: Factor) -> tuple[bool, list[str], str]:
    mentioned = [factor] if isinstance(factor, Var) else factor.variables
    kind = "" if isinstance(factor, Var) else factor.kind
    return all(var.role != "index" for var in mentioned), sorted(var.name for var in mentioned), kind


def _factor(factor: Factor) -> Expr:
    if isinstance(factor, Var):
        return factor
    if factor.kind == "opaque" or factor.kind == "data":
        assert factor.expr is not None
        return factor.expr
    if factor.kind == "select":
        return Select(to_condition(factor.args[0]), to_expr(factor.args[1]), to_expr(factor.args[2]))
    return Binary(factor.kind, to_expr(factor.args[0]), to_expr(factor.args[1]))


def to_condition(fact: Poly) -> Expr:
    """`fact >= 0`, written as a limit on the loop variables in it."""
    if fact.constant is not None:
        return Const(fact.constant >= 0, BOOL)
    moving = Poly({m: c for m, c in fact.terms.items() if any(v.role == "index" for v in Poly({m: c}).variables)})
    if not moving.terms:
        moving = fact - fact.offset
    if all(scale < 0 for scale in moving.terms.values()):
        return Compare("lt", to_expr(-moving), to_expr(fact - moving + 1))
    return Compare("ge", to_expr(moving), to_expr(moving - fact))
