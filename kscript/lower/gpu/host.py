"""Divides a kernel into launches. What is around them, and the checks that need no memory, the host runs."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, ceil_div
from kscript.errors import ScheduleError
from kscript.ir.build import ZERO
from kscript.ir.launches import BLOCK_AXES, THREAD_AXES, host_can_evaluate
from kscript.ir.nodes import Allocate, Assert, Body, Compare, Const, For, If, Let, LoopKind, Stmt, Var
from kscript.ir.traverse import expressions, find, replace_buffers, statements, substitute
from kscript.lower.gpu.leaves import guarded, serial
from kscript.lower.gpu.threads import LANES
from kscript.lower.scopes import Scope

_THREADS_OF_PARALLEL_LOOP = 128


def _is_bound(loop: For) -> bool:
    return loop.thread_axis in (*BLOCK_AXES, *THREAD_AXES)


def _needs_grid(stmt: Stmt) -> bool:
    return any(loop.thread_axis in BLOCK_AXES for loop in find(For, [stmt]))


def _has_threads(stmt: Stmt) -> bool:
    return any(_is_bound(loop) or loop.intrinsic for loop in find(For, [stmt]))


def bind_parallel_loops(body: Body) -> Body:
    """A parallel loop that is not part of a launch becomes one."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL and host_can_evaluate(stmt.start, stmt.stop):
            stmt = stmt if _has_threads(stmt) else _on_threads(stmt)
        if isinstance(stmt, Allocate) or (isinstance(stmt, For) and not _is_bound(stmt) and not stmt.intrinsic):
            stmt = replace(stmt, body=bind_parallel_loops(stmt.body))
        result.append(stmt)
    return tuple(result)


def _on_threads(loop: For) -> For:
    block, thread, count = Var(f"{loop.name}_block"), Var(f"{loop.name}_thread"), _THREADS_OF_PARALLEL_LOOP
    value = to_expr(to_poly(loop.start) + Poly.of(block) * count + Poly.of(thread))
    body = guarded(substitute(loop.body, {loop.var: value}), [Compare("lt", value, loop.stop)])
    inner = For(thread, ZERO, Const(count), body, LoopKind.THREAD, "threadIdx.x")
    blocks = to_expr(ceil_div(to_poly(loop.stop) - to_poly(loop.start), count))
    return For(block, ZERO, blocks, (inner,), LoopKind.THREAD, "blockIdx.x")


def _fits_one_row(stmt: Stmt) -> bool:
    """Whether it needs at most one block, of threads along x."""
    return all(not loop.intrinsic and (loop.thread_axis == LANES or not _is_bound(loop)) for loop in find(For, [stmt]))


def divide_into_launches(body: Body, scope: Scope, launch: Callable[[Body, Scope], Stmt]) -> Body:
    """Neighbouring statements that one row of threads can run share a launch."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, Allocate) and (
            _needs_grid(stmt) or (stmt.buffer.scope != "shared" and not _fits_one_row(stmt))
        ):
            buffer = replace(stmt.buffer, scope="global")
            merged = (*body[:position], *replace_buffers(stmt.body, {stmt.buffer: buffer}), *body[position + 1 :])
            return (Allocate(buffer, divide_into_launches(merged, scope, launch)),)
    result: list[Stmt] = []
    for is_small, group in groupby(body, _fits_one_row):
        run = tuple(group)
        result += (launch(run, scope),) if is_small else (_launches(stmt, scope, launch) for stmt in run)
    return tuple(result)


def _launches(stmt: Stmt, scope: Scope, launch: Callable[[Body, Scope], Stmt]) -> Stmt:
    if isinstance(stmt, For) and stmt.kind is not LoopKind.THREAD and _needs_grid(stmt):
        if not host_can_evaluate(stmt.start, stmt.stop):
            raise ScheduleError(
                f"loop {stmt.name} holds launches, so its bounds must be formulas of the sizes", stmt.span
            )
        return replace(serial(stmt), body=divide_into_launches(stmt.body, scope.inside(stmt), launch))
    return launch((stmt,), scope)


def is_host_check(check: Stmt) -> bool:
    """The others have loops, or arithmetic that only compiled code gets exactly right."""
    return all(
        isinstance(stmt, (Let, Assert, If)) and host_can_evaluate(*expressions(stmt)) for stmt in statements([check])
    )
