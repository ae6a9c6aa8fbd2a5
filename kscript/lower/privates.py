"""A scalar that is stored once becomes a value, and any other temporary inside a vector gets a cell for each lane."""

from dataclasses import replace

from kscript.ir.nodes import Allocate, Body, For, Let, Load, LoopKind, Prefetch, Stmt, Store, Var
from kscript.ir.traverse import bottom_up, find, map_expressions, replace_buffers, rewrite_accesses, rewrite_statements
from kscript.lower.queries import uses


def bind_scalars(body: Body) -> Body:
    """An emitter sees which values are the same in all lanes, or rise from lane to lane; memory would hide that."""
    scalars = [allocation for allocation in find(Allocate, body) if not allocation.buffer.shape]
    kept = {allocation.buffer for allocation in scalars if not _is_stored_first_and_once(allocation)}
    values = {each.buffer: Var(each.buffer.name, each.buffer.dtype) for each in scalars if each.buffer not in kept}
    if not values:
        return body
    read = bottom_up(lambda expr: values.get(expr.buffer, expr) if isinstance(expr, Load) else expr)

    def bind(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Allocate) and stmt.buffer in values:
            return stmt.body
        stmt = map_expressions(stmt, read)
        return Let(values[stmt.buffer], stmt.value) if isinstance(stmt, Store) and stmt.buffer in values else stmt

    return rewrite_statements(body, bind)


def _is_stored_first_and_once(allocation: Allocate) -> bool:
    own = (use for use in uses(allocation.body) if use.cell.buffer is allocation.buffer)
    first, others = next(own, None), list(own)
    if first is None or not first.writes or not isinstance(first.stmt, Store):
        return False
    is_only_read = all(not use.writes and not isinstance(use.stmt, Prefetch) for use in others)
    return is_only_read and _always_runs(first.stmt, allocation.body)


def _always_runs(stmt: Stmt, body: Body) -> bool:
    return any(each is stmt or (isinstance(each, Allocate) and _always_runs(stmt, each.body)) for each in body)


def give_lanes(body: Body) -> Body:
    def widen(loop: Stmt) -> Stmt:
        if not isinstance(loop, For) or loop.kind is not LoopKind.VECTORIZED:
            return loop
        wide = {
            each.buffer: replace(each.buffer, shape=(*each.buffer.shape, loop.stop))
            for each in find(Allocate, loop.body)
        }

        def redirect(cell: Load) -> Load:
            return Load(wide[cell.buffer], (*cell.indices, loop.var), cell.span) if cell.buffer in wide else cell

        return replace(loop, body=replace_buffers(rewrite_accesses(loop.body, redirect), wide)) if wide else loop

    return rewrite_statements(body, widen)
