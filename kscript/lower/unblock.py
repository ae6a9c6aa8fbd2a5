"""Blocks become their bodies under their guards, and the loops that `fuse` merged become divisions."""

from dataclasses import replace

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, product
from kscript.ir.build import ZERO, all_of
from kscript.ir.nodes import Block, Body, Compare, Expr, If, Stmt, Store, Unravel, Var
from kscript.ir.traverse import rewrite_statements, substitute


def unblock(body: Body) -> Body:
    """Inits must have been hoisted."""
    return rewrite_statements(body, _opened)


def _opened(stmt: Stmt) -> Stmt | Body:
    if isinstance(stmt, Block):
        body = substitute(stmt.body, {axis.var: axis.binding for axis in stmt.axes})
        body = rewrite_statements(body, _streaming) if stmt.streaming else body
        return If(all_of(stmt.guard), body) if stmt.guard else body
    if isinstance(stmt, Unravel):
        return If(all_of(in_range(stmt)), substitute(stmt.body, digits_of(stmt)))
    return stmt


def in_range(unravel: Unravel) -> list[Expr]:
    total = to_expr(product([to_poly(extent) for extent in unravel.extents]))
    return [Compare("ge", unravel.index, ZERO), Compare("lt", unravel.index, total)]


def _streaming(stmt: Stmt) -> Stmt:
    return replace(stmt, streaming=True) if isinstance(stmt, Store) else stmt


def digits_of(unravel: Unravel) -> dict[Var, Expr]:
    rest: Poly = to_poly(unravel.index)
    digits = {}
    for part, extent in zip(unravel.parts[:0:-1], map(to_poly, unravel.extents[:0:-1]), strict=True):
        digits[part], rest = to_expr(rest % extent), rest // extent
    return digits | {unravel.parts[0]: to_expr(rest)}
