"""The passes in their order."""

from dataclasses import replace

from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Allocate, Assert, Buffer, For, Function, LoopKind, Stmt
from kscript.ir.program import ArrayArgument, ArrayResult, Program
from kscript.ir.traverse import replace_buffers, rewrite_statements
from kscript.lower.arguments import bind_arguments
from kscript.lower.flatten import Flattener
from kscript.lower.unblock import unblock
from kscript.target import Target


def lower(function: Function, target: Target, may_alias: frozenset[Buffer] = frozenset()) -> Program:
    """`may_alias` are the parameters that may be the same array as another."""
    with deep_recursion():
        arguments, opening = bind_arguments(function, may_alias)
        body = function.body
        for buffer in function.temporaries:
            body = (Allocate(buffer, body),)
        body = rewrite_statements(unblock(body), _plain)
        flat = Flattener()
        return Program(
            function.name,
            tuple(replace(a, buffer=flat.buffer(a.buffer)) if isinstance(a, ArrayArgument) else a for a in arguments),
            (*opening, *rewrite_statements(function.requires, _plain)),
            tuple(ArrayResult(flat.buffer(result.buffer), result.buffer.shape) for result in function.results),
            flat.body(body),
            function.fastmath,
        )


def _plain(stmt: Stmt) -> Stmt:
    if isinstance(stmt, Assert):
        return replace(stmt, message=stmt.message.replace("{", "{{").replace("}", "}}"))
    if isinstance(stmt, Allocate):
        placed = replace(stmt.buffer, scope="global" if stmt.buffer.shape else "local")
        return Allocate(placed, replace_buffers(stmt.body, {stmt.buffer: placed}))
    if isinstance(stmt, For) and stmt.kind in (LoopKind.VECTORIZED, LoopKind.UNROLLED):
        return replace(stmt, kind=LoopKind.SERIAL)
    return stmt
