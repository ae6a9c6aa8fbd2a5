"""What a pass knows at one place in a kernel, and walks that keep track of it."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache, reduce

from kscript.arith.convert import to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, conjuncts, negate
from kscript.ir.dtypes import INT64
from kscript.ir.limits import MAX_INDEX_SCALAR
from kscript.ir.nodes import (
    Assert,
    Binary,
    Body,
    Call,
    Compare,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    Stmt,
    Unary,
    Unravel,
    Var,
)
from kscript.ir.traverse import bodies, map_bodies, operands

_INDEX_OPERATORS = ("add", "sub", "mul", "floordiv", "mod", "min", "max")
_LARGEST_SCALE = 1 << 24  # a larger multiple of a variable may be meant to wrap


@lru_cache(8192)
def _scalars(expr: Expr) -> frozenset[Var] | None:
    """The scalar parameters in an expression, or None unless it is index arithmetic."""
    if expr.dtype is not INT64:
        return None
    match expr:
        case Var():
            return frozenset([expr] if expr.role == "scalar" else [])
        case Const(value):
            return frozenset() if abs(value) <= MAX_INDEX_SCALAR else None
        case Binary(op) if op not in _INDEX_OPERATORS:
            return None
        case Binary() | Unary("neg") | Call("abs"):
            found: frozenset[Var] = frozenset()
            for operand in operands(expr):
                if (more := _scalars(operand)) is None:
                    return None
                found |= more
            return found
    return None


def _cannot_wrap(poly: Poly) -> bool:
    """Products of sizes count iterations. Other high powers, and what `to_poly` gave up on, could be anything."""
    for term, scale in poly.terms.items():
        roles = [each.role for each in term if isinstance(each, Var)]
        is_unknown = any(not isinstance(each, Var) and each.expr is not None and not each.args for each in term)
        is_power = roles.count("index") > 2 or ("scalar" in roles and len(term) > 2)
        if is_unknown or is_power or (term and abs(scale) >= _LARGEST_SCALE):
            return False
    return True


class Scope:
    """The loops and conditions around a statement. Its `context` is worked out only if a pass asks for it."""

    def __init__(self, loops: tuple[For, ...], bounded: frozenset[Var], context: Callable[[], Context]) -> None:
        self.loops = loops
        self._bounded = bounded  # the scalar parameters that are too small to make an index wrap
        self._context = context
        self._inner: dict[object, Scope] = {}

    @staticmethod
    def after(checks: Body) -> "Scope":
        """The top of a kernel whose opening `checks` have passed."""
        context = Context()
        for check in checks:
            if isinstance(check, Assert) and check.failure != "size":
                context = context.assuming(check.condition)
        scalars = {var for fact in context.facts for var in fact.variables if var.role == "scalar"}
        limits = {var: (Poly.of(var) + MAX_INDEX_SCALAR, -Poly.of(var) + MAX_INDEX_SCALAR) for var in scalars}
        bounded = frozenset(var for var in scalars if all(map(context.proves, limits[var])))
        kept = [fact for fact in context.facts if fact.variables.isdisjoint(scalars - bounded)]
        return Scope((), bounded, lambda: Context().with_facts(kept))

    @cached_property
    def context(self) -> Context:
        return self._context()

    @property
    def vector_loop(self) -> For | None:
        return next((loop for loop in self.loops if loop.kind is LoopKind.VECTORIZED), None)

    def inside(self, loop: For) -> "Scope":
        """Only the variable, bounds and kind of `loop` are to be relied on afterwards."""
        key = loop.var, loop.start, loop.stop, loop.kind
        if key not in self._inner:
            self._inner[key] = Scope(
                (*self.loops, loop),
                self._bounded,
                lambda: self.context.with_range(loop.var, to_poly(loop.start), to_poly(loop.stop)),
            )
        return self._inner[key]

    def below(self, stmt: Stmt) -> "Scope":
        """Inside any statement but an `If`. The parts of an `Unravel` count as loops."""
        if isinstance(stmt, Unravel):
            return self.within(For(part, ZERO, size, ()) for part, size in zip(stmt.parts, stmt.extents, strict=True))
        return self.inside(stmt) if isinstance(stmt, For) else self

    def within(self, loops: Iterable[For]) -> "Scope":
        return reduce(Scope.inside, loops, self)

    def given(self, facts: Iterable[Poly]) -> "Scope":
        listed = tuple(facts)
        if listed and listed not in self._inner:
            self._inner[listed] = Scope(self.loops, self._bounded, lambda: self.context.with_facts(listed))
        return self._inner[listed] if listed else self

    def assuming(self, condition: Expr) -> "Scope":
        return self.given(fact for term in conjuncts(condition) for fact in self.facts(term) or ())

    def proves(self, *claims: Poly) -> bool:
        return all(self.context.proves(claim) if claim.constant is None else claim.constant >= 0 for claim in claims)

    def exact(self, expr: Expr) -> Poly | None:
        """The value of an index expression, unless it involves data or could wrap."""
        scalars = _scalars(expr)
        if scalars is None or not scalars <= self._bounded:
            return None
        return poly if _cannot_wrap(poly := to_poly(expr)) else None

    def gap(self, left: Expr, right: Expr) -> Poly | None:
        first = self.exact(left)
        second = None if first is None else self.exact(right)
        return None if first is None or second is None else first - second

    def facts(self, condition: Expr) -> list[Poly] | None:
        """Polynomials that are all at least 0 exactly when a comparison of indices holds."""
        if not isinstance(condition, Compare) or condition.op == "ne":
            return None
        if (gap := self.gap(condition.left, condition.right)) is None:
            return None
        if condition.op == "eq":
            return [gap, -gap]
        return [(gap if condition.op in ("ge", "gt") else -gap) - (condition.op in ("gt", "lt"))]


def descend(stmt: Stmt, scope: Scope, change: Callable[[Body, Scope], Body]) -> Stmt:
    """Change each body of `stmt`, given the scope inside it."""
    if isinstance(stmt, If):
        then = change(stmt.then, scope.assuming(stmt.condition))
        otherwise = stmt.otherwise and change(stmt.otherwise, scope.assuming(negate(stmt.condition)))
        return stmt if (then, otherwise) == (stmt.then, stmt.otherwise) else If(stmt.condition, then, otherwise)
    inner = scope.below(stmt)
    return map_bodies(stmt, lambda body: change(body, inner))


def walk(body: Body, scope: Scope) -> Iterator[tuple[Stmt, Scope]]:
    """Every statement with the scope around it, in source order."""
    for stmt in body:
        yield stmt, scope
        if isinstance(stmt, If):
            yield from walk(stmt.then, scope.assuming(stmt.condition))
            yield from walk(stmt.otherwise, scope.assuming(negate(stmt.condition))) if stmt.otherwise else ()
        else:
            for inner in bodies(stmt):
                yield from walk(inner, scope.below(stmt))


def rewrite_loops(body: Body, scope: Scope, rule: Callable[[For, Scope], Stmt | Body]) -> Body:
    """Apply `rule` to every loop and the scope around it, inner loops first."""
    result: list[Stmt] = []
    for stmt in body:
        stmt = descend(stmt, scope, lambda inner, within: rewrite_loops(inner, within, rule))
        new = rule(stmt, scope) if isinstance(stmt, For) else stmt
        result += new if isinstance(new, tuple) else (new,)
    return tuple(result)
