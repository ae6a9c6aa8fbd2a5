"""Takes out the conditions, clamps and divisions of indices that the loops around them decide."""

from dataclasses import replace

from kscript.arith import simplify as polynomials
from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import FALSE, TRUE, all_of, conjuncts, is_const, negate
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.nodes import (
    Allocate,
    Binary,
    Body,
    Call,
    Compare,
    Const,
    Expr,
    For,
    If,
    LoopKind,
    Select,
    Stmt,
    Unary,
)
from kscript.ir.traverse import bottom_up, jumps, map_expressions, substitute
from kscript.lower.queries import extent_of
from kscript.lower.scopes import Scope, descend


def simplify(body: Body, scope: Scope) -> Body:
    change = bottom_up(lambda expr: _expression(expr, scope))
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, If):
            result += _branch(stmt, scope)
            continue
        stmt = map_expressions(stmt, change)
        if isinstance(stmt, For) and _runs_at_most_once(stmt):
            result += simplify(substitute(stmt.body, {stmt.var: stmt.start}), scope) if extent_of(stmt) == 1 else ()
            continue
        stmt = descend(stmt, scope, simplify)
        is_idle = isinstance(stmt, For) and not stmt.body and is_pure(stmt.start, stmt.stop)
        result += () if is_idle or (isinstance(stmt, Allocate) and not stmt.body) else (stmt,)
    return tuple(result)


def simplify_expression(expr: Expr, scope: Scope) -> Expr:
    return bottom_up(lambda node: _expression(node, scope))(expr)


def _runs_at_most_once(loop: For) -> bool:
    extent = extent_of(loop)
    is_plain = loop.kind is not LoopKind.THREAD and is_pure(loop.start, loop.stop)
    return extent is not None and extent <= 1 and is_plain and not jumps(loop.body)


def _branch(stmt: If, scope: Scope) -> Body:
    terms, inner = [], scope
    for term in conjuncts(stmt.condition):
        terms.append(simplify_expression(term, inner))
        if is_const(terms[-1], False):
            break
        inner = inner.assuming(terms[-1])
    condition = FALSE if terms and is_const(terms[-1], False) and is_pure(*terms) else all_of(terms)
    if isinstance(condition, Const):
        return simplify(stmt.then if condition.value else stmt.otherwise, scope)
    new = descend(replace(stmt, condition=condition), scope, simplify)
    assert isinstance(new, If)
    if new.then:
        return (new,)
    return (If(negate(condition), new.otherwise),) if new.otherwise or not is_pure(condition) else ()


def _expression(expr: Expr, scope: Scope) -> Expr:
    """One node whose operands are simplified already."""
    match expr:
        case Compare(op, left, right) if left.dtype is INT64:
            facts = scope.facts(Compare("eq", left, right) if op == "ne" else expr)
            if facts is not None and (holds := _decide(facts, scope)) is not None:
                return TRUE if holds != (op == "ne") else FALSE
        case Select(Const(picks_first), then, otherwise):
            return then if picks_first else otherwise
        case Select(condition, Const(True), Const(False)) if expr.dtype is BOOL:
            return condition
        case Select(condition, Const(first), Const(second)) if expr.dtype is BOOL and first == second:
            return expr.then if is_pure(condition) else expr
        case Unary("not", Const() as value):
            return negate(value)
        case Binary("and" | "or" as op, Const(value), other) | Binary("and" | "or" as op, other, Const(value)):
            if expr.dtype is BOOL and (value == (op == "and") or is_pure(other)):
                return other if value == (op == "and") else Const(value, BOOL)
        case Binary("min" | "max" as op, left, right) if (gap := scope.gap(left, right)) is not None:
            sign = 1 if scope.proves(gap) else -1 if scope.proves(-gap) else 0
            return expr if not sign else left if (sign > 0) == (op == "max") else right
        case Call("abs", (value,)) if (exact := scope.exact(value)) is not None and scope.proves(exact):
            return value
        case Binary("floordiv" | "mod") if (exact := scope.exact(expr)) is not None:
            simpler = polynomials.simplify(exact, scope.context)
            return expr if simpler == exact and simpler.factor is not None else to_expr(simpler)
        case Binary("sub", left, right) if scope.exact(expr) is not None and not isinstance(right, Const):
            return to_expr(to_poly(expr))  # Where a temporary has shrunk, the outer loops cancel.
    return expr


def _decide(facts: list[Poly], scope: Scope) -> bool | None:
    if scope.proves(*facts):
        return True
    return False if any(scope.proves(-fact - 1) for fact in facts) else None
