"""The passes for a CPU, in their order."""

from dataclasses import replace

from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Buffer, For, Function, LoopKind, Stmt
from kscript.ir.program import Program
from kscript.ir.traverse import rewrite_statements
from kscript.lower.frame import Frame
from kscript.lower.guards import hoist_guards
from kscript.lower.memory import pad_temporaries, place_temporaries
from kscript.lower.simplify import simplify
from kscript.lower.temporaries import allocate_temporaries
from kscript.lower.unblock import unblock
from kscript.target import Target


def lower(function: Function, target: Target, may_alias: frozenset[Buffer] = frozenset()) -> Program:
    """`may_alias` are the parameters that may be the same array as another."""
    with deep_recursion():
        frame = Frame.of(function, may_alias)
        scope = frame.scope
        body = pad_temporaries(unblock(allocate_temporaries(frame.function)), target)
        body = hoist_guards(simplify(body, scope), scope)
        body = rewrite_statements(body, _plain)
        return frame.program(place_temporaries(body, scope))


def _plain(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For) and stmt.kind is not LoopKind.PARALLEL:
        return replace(stmt, kind=LoopKind.SERIAL)
    return stmt
