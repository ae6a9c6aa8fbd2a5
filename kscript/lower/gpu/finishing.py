"""The last touches to the flat code that each thread runs."""

from dataclasses import replace

from kscript.ir.build import cast
from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.nodes import Body, Call, Compare, Const, For, If, Let, LoopKind, Prefetch, Reduce, Stmt, Store, Var
from kscript.ir.traverse import bodies, jumps, rewrite_statements
from kscript.lower.gpu.asynchronous import asynchronous_copy
from kscript.lower.gpu.leaves import is_counted, serial
from kscript.lower.guards import trim
from kscript.lower.queries import extent_of, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.target import Target

_MOST_UNROLLED = 2048  # statements
_CANNOT_GIVE_SUBNORMAL = Const(2.0**-100, FLOAT32)


def _size(body: Body) -> int:
    def copies(stmt: Stmt) -> int:
        return extent_of(stmt) or 1 if isinstance(stmt, For) and stmt.kind is LoopKind.UNROLLED else 1

    return sum(copies(stmt) * sum(map(_size, bodies(stmt))) or 1 for stmt in body)


def shape_loops(body: Body, scope: Scope) -> Body:
    """Unroll where that keeps a private buffer in registers, and let other loops stop where their guard does."""

    def rule(loop: For, around: Scope) -> Stmt:
        if loop.kind in (LoopKind.THREAD, LoopKind.VECTORIZED) or (loop.kind is LoopKind.UNROLLED and is_counted(loop)):
            return loop
        if not is_counted(loop):
            return trim(serial(loop), around)
        picks_registers = any(use.cell.buffer.scope == "local" and loop.var in use.variables for use in uses(loop.body))
        unrolled = replace(loop, kind=LoopKind.UNROLLED)
        return (
            unrolled
            if picks_registers and not jumps(loop.body) and _size((unrolled,)) <= _MOST_UNROLLED
            else serial(loop)
        )

    return rewrite_loops(body, scope, rule)


def choose_instructions(body: Body, target: Target) -> Body:
    def rule(stmt: Stmt) -> Stmt | Body:
        if isinstance(stmt, Store) and stmt.streaming:
            return asynchronous_copy(stmt, target) or replace(stmt, streaming=False)
        if isinstance(stmt, Reduce) and stmt.atomic and stmt.reducer == "add" and stmt.cells[0].dtype is FLOAT32:
            return _keeping_subnormals(stmt) if stmt.values[0].dtype is FLOAT32 else stmt
        return () if isinstance(stmt, Prefetch) else stmt

    return rewrite_statements(body, rule)


def _keeping_subnormals(update: Reduce) -> Body:
    """The hardware's atomic sum flushes them, so a tiny value is added in float64, by compare and swap."""
    value = Var("addend", FLOAT32)
    is_tiny = Compare("lt", Call("abs", (value,), FLOAT32), _CANNOT_GIVE_SUBNORMAL)
    exact, quick = (replace(update, values=(each,)) for each in (cast(value, FLOAT64), value))
    return Let(value, update.values[0]), If(is_tiny, (exact,), (quick,))
