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
from kscript.lower.scopes import Scope

_THREADS_OF_PARALLEL_LOOP = 128


def _is_bound(loop: For) -> bool:
    return loop.thread_axis in (*BLOCK_AXES, *THREAD_AXES)


def _needs_grid(stmt: Stmt) -> bool:
    return any(loop.thread_axis in BLOCK_AXES for loop in find(For, [stmt]))


def _has_threads(stmt: Stmt) -> bool:
    return any(map(_is_bound, find(For, [stmt])))


def bind_parallel_loops(body: Body) -> Body:
    """A parallel loop that is not part of a launch becomes one."""
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and stmt.kind is LoopKind.PARALLEL and host_can_evaluate(stmt.start, stmt.stop):
            stmt = stmt if _has_threads(stmt) else _on_threads(stmt)
        if isinstance(stmt, Allocate) or (isinstance(stmt, For) and not _is_bound(stmt)):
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


def divide_into_launches(body: Body, scope: Scope, launch: Callable[[Body, Scope], Stmt]) -> Body:
    """Neighbouring statements with no threads share a launch of one thread."""
    result: list[Stmt] = []
    for has_threads, group in groupby(body, _has_threads):
        run = tuple(group)
        result += () if has_threads else (launch(run, scope),)
        for stmt in run if has_threads else ():
            if isinstance(stmt, Allocate) and (_needs_grid(stmt) or stmt.buffer.scope != "shared"):
                buffer = replace(stmt.buffer, scope="global")
                inner = replace_buffers(stmt.body, {stmt.buffer: buffer})
                result.append(Allocate(buffer, divide_into_launches(inner, scope, launch)))
            elif isinstance(stmt, For) and stmt.kind is not LoopKind.THREAD and _needs_grid(stmt):
                if not host_can_evaluate(stmt.start, stmt.stop):
                    raise ScheduleError(
                        f"loop {stmt.name} holds launches, so its bounds must be formulas of the sizes", stmt.span
                    )
                result.append(replace(serial(stmt), body=divide_into_launches(stmt.body, scope.inside(stmt), launch)))
            else:
                result.append(launch((stmt,), scope))
    return tuple(result)


def is_host_check(check: Stmt) -> bool:
    """The others have loops, or arithmetic that only compiled code gets exactly right."""
    return all(
        isinstance(stmt, (Let, Assert, If)) and host_can_evaluate(*expressions(stmt)) for stmt in statements([check])
    )
