"""Strided stores that fill a stretch between them, as the channels of pixels do, are shuffled and stored whole.

This runs on flat buffers.
"""

from dataclasses import replace
from itertools import product

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO
from kscript.ir.nodes import Allocate, Body, Buffer, Const, For, Load, LoopKind, Stmt, Store, Var
from kscript.ir.traverse import bound_inside, jumps, rewrite_statements
from kscript.lower.queries import Use, allocated, extent_of, is_spelled_out, uses

_LONGEST_STRIDE = 8


def interleave_stores(body: Body) -> Body:
    def gather(loop: Stmt) -> Stmt | Body:
        if not isinstance(loop, For) or loop.kind is not LoopKind.VECTORIZED or jumps(loop.body):
            return loop
        by_buffer: dict[Buffer, list[Use]] = {}
        for use in uses(loop.body):
            by_buffer.setdefault(use.cell.buffer, []).append(use)
        copies: list[For] = []
        stages = []
        for buffer, group in by_buffer.items():
            if (found := _stretch(group, loop)) and buffer not in allocated(loop.body):
                first, stride = found
                stages.append(Buffer("interleaved", buffer.dtype, (Const(stride * (extent_of(loop) or 0)),), "local"))
                copies.append(_copy(stages[-1], buffer, first, stride, loop))
                loop = _redirected(loop, buffer, stages[-1], first)
        result: Body = (loop, *copies)
        for stage in stages:
            result = (Allocate(stage, result),)
        return result

    return rewrite_statements(body, gather)


def _certain_stores(body: Body) -> set[Stmt]:
    found: set[Stmt] = {stmt for stmt in body if isinstance(stmt, Store)}
    for stmt in body:
        if isinstance(stmt, Allocate) or (isinstance(stmt, For) and is_spelled_out(stmt) and not jumps(stmt.body)):
            found |= _certain_stores(stmt.body)
    return found


def _stretch(group: list[Use], loop: For) -> tuple[Poly, int] | None:
    """The first cell and the stride, if the accesses are all stores and fill exactly one stretch."""
    if not all(isinstance(use.stmt, Store) and use.writes and is_pure(*use.cell.indices) for use in group):
        return None
    forms = [to_poly(use.cell.indices[0]).linear_in(loop.var) for use in group]
    stride = forms[0] and forms[0][0].constant
    if not stride or not 1 < stride <= _LONGEST_STRIDE or not {use.stmt for use in group} <= _certain_stores(loop.body):
        return None
    places: list[Poly] = []
    for use, form in zip(group, forms, strict=True):
        if form is None or form[0] != stride:
            return None
        for steps in product(*(range(extent_of(each) or 0) for each in use.loops)):
            values = {each.var: to_poly(each.start) + step for each, step in zip(use.loops, steps, strict=True)}
            places.append(form[1].substitute(values))
            if len(places) > stride:
                return None
    first = min(places, key=lambda place: place.offset, default=Poly.of(0))
    is_filled = {(place - first).constant for place in places} == set(range(stride))
    return (first, stride) if is_filled and first.variables.isdisjoint(bound_inside(loop.body)) else None


def _redirected(loop: For, buffer: Buffer, stage: Buffer, first: Poly) -> For:
    def redirect(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Store) and stmt.buffer is buffer:
            return Store(stage, (to_expr(to_poly(stmt.indices[0]) - first),), stmt.value)
        return stmt

    return replace(loop, body=rewrite_statements(loop.body, redirect))


def _copy(stage: Buffer, buffer: Buffer, first: Poly, stride: int, loop: For) -> For:
    part, lane = Var("part"), Var("lane")
    place = Poly.of(part) * to_poly(loop.stop) + Poly.of(lane)
    store = Store(buffer, (to_expr(first + place),), Load(stage, (to_expr(place),)))
    return For(part, ZERO, Const(stride), (replace(loop, var=lane, body=(store,)),), LoopKind.UNROLLED)
