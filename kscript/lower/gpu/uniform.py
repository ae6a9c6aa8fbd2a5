"""Makes the control flow around barriers the same in all threads of a block, and then drops the markers."""

from dataclasses import replace

from kscript.arith.convert import to_expr, to_poly
from kscript.errors import ScheduleError
from kscript.ir.nodes import Allocate, Body, Compare, For, Stmt
from kscript.ir.traverse import rewrite_statements, variables
from kscript.lower.gpu.leaves import Path, guarded, leaves, scope_at
from kscript.lower.gpu.reductions import gathers
from kscript.lower.gpu.threads import Threads
from kscript.lower.unblock import unblock


def even_out_loops(body: Body, threads: Threads, path: Path = ()) -> Body:
    """Where threads may have to wait for each other in a loop, all of them get the same iterations and a guard."""
    ids = {threads.id(axis) for axis in threads.axes}
    result: list[Stmt] = []
    for stmt in body:
        if isinstance(stmt, For) and not ids.isdisjoint(variables(stmt.start, stmt.stop)):
            context = scope_at(path, threads.scope).context
            start, stop = context.lower(to_poly(stmt.start), ids), context.upper(to_poly(stmt.stop), ids)
            if not _keeps_to_itself(stmt, path, threads):
                if start is None or stop is None:
                    problem = f"threads must wait for each other in loop {stmt.name}, whose bounds differ among them"
                    raise ScheduleError(problem, stmt.span)
                guard = [Compare("ge", stmt.var, stmt.start), Compare("lt", stmt.var, stmt.stop)]
                stmt = replace(stmt, start=to_expr(start), stop=to_expr(stop), body=guarded(stmt.body, guard))
        if isinstance(stmt, (For, Allocate)):
            stmt = replace(stmt, body=even_out_loops(stmt.body, threads, (*path, stmt)))
        result.append(stmt)
    return tuple(result)


def _keeps_to_itself(loop: For, path: Path, threads: Threads) -> bool:
    for block, inner in leaves(loop.body):
        shares = any(isinstance(each, Allocate) and each.buffer.scope == "shared" for each in inner)
        if shares or any(gathers(block, (*path, *inner), threads)):
            return False
    return threads.marked(path) == threads.axes


def for_every_thread(body: Body, threads: Threads) -> Body:
    """The code that each thread runs."""
    return unblock(
        rewrite_statements(body, lambda stmt: stmt.body if isinstance(stmt, For) and threads.is_marker(stmt) else stmt)
    )
