"""For loops that are marked in the source, or that no rule knows: threads and vectors, but no rearranging."""

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.rewrite import loops_in
from kscript.auto.patterns import SCATTERED, lane_cost, mentions
from kscript.auto.planner import Planner
from kscript.ir.nodes import Body, For, LoopKind
from kscript.ir.traverse import bodies


def _outermost_loops(body: Body) -> list[For]:
    return [
        loop
        for stmt in body
        for loop in (
            [stmt] if isinstance(stmt, For) else [lp for part in bodies(stmt) for lp in _outermost_loops(part)]
        )
    ]


def _has_contiguous_accesses(plan: Planner, loop: For) -> bool:
    uses = (use for uses in uses_by_buffer(hoist_inits(plan.sch.function)).values() for use in uses)
    moving = [use for use in uses if use.touch.buffer.scope != "local" and mentions(use, loop.var)]
    return bool(moving) and all(lane_cost(use, loop.var) < SCATTERED for use in moving)


def mark_loops(plan: Planner, body: Body, threads: bool, lanes: bool = True) -> None:
    """Leave the loops as they are, and give threads to the outermost and vectors to the innermost that allow it."""
    for loop in _outermost_loops(body):
        inner = loops_in(loop.body)
        kinds = {each.kind for each in (loop, *inner)}
        is_free, has_threads = loop.kind is LoopKind.SERIAL, LoopKind.PARALLEL in kinds
        if threads and is_free and inner and not has_threads and plan.attempt("parallel", loop.name):
            has_threads = True
        elif lanes and is_free and not inner and _has_contiguous_accesses(plan, loop):
            plan.attempt("vectorize", loop.name)
        if loop.kind is not LoopKind.VECTORIZED:
            mark_loops(plan, loop.body, threads and not has_threads, lanes)
