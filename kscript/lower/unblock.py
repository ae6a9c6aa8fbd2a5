"""Blocks become their bodies under their guards, and the loops that `fuse` merged become divisions."""

from dataclasses import replace
from itertools import starmap

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, product
from kscript.ir.build import ZERO, all_of, is_const
from kscript.ir.nodes import Block, Body, Compare, Expr, For, If, Let, LoopKind, Stmt, Store, Unravel, Var
from kscript.ir.traverse import find, rewrite_statements, substitute, variables
from kscript.lower.queries import extent_of


def unblock(body: Body) -> Body:
    """Inits must have been hoisted."""
    return rewrite_statements(body, _opened)


def unblock_outer_fuses_apart(body: Body) -> Body:
    """As `unblock`, but an `Unravel` around real loops stays until `bind_digits`.

    Its parts are then plain variables with ranges, about which much more can be proved than about their divisions.
    """
    spelled_out = {loop.var for loop in find(For, body) if loop.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED)}

    def opened(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Unravel) and spelled_out.isdisjoint(variables(stmt.index)):
            if any(loop.kind is LoopKind.VECTORIZED or extent_of(loop) is None for loop in find(For, stmt.body)):
                single = {part: ZERO for part, size in zip(stmt.parts, stmt.extents, strict=True) if is_const(size, 1)}
                return If(all_of(in_range(stmt)), (replace(stmt, body=substitute(stmt.body, single)),))
        return _opened(stmt)

    return rewrite_statements(body, opened)


def bind_digits(body: Body) -> Body:
    def bind(stmt: Stmt) -> Stmt | Body:
        return (*starmap(Let, digits_of(stmt).items()), *stmt.body) if isinstance(stmt, Unravel) else stmt

    return rewrite_statements(body, bind)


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
