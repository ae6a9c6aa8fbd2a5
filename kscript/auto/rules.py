"""Picks a rule for each loop nest from the way it accesses memory."""

from functools import partial
from itertools import takewhile

from kscript.analysis.rewrite import blocks_in
from kscript.auto.contractions import find_contraction
from kscript.auto.fusion import independent_first, inline_producers, is_marked, merge_rows, strip_pipelines
from kscript.auto.invariants import hoist_invariants
from kscript.auto.lanes import is_worth_threads
from kscript.auto.maps import schedule_map
from kscript.auto.marking import mark_loops
from kscript.auto.nest import Nest
from kscript.auto.planner import Planner
from kscript.auto.prepacked import is_prepacked, schedule_prepacked
from kscript.auto.reductions import reduce_along, widen_totals
from kscript.auto.rows import part_contractions, schedule_rows
from kscript.auto.tiles import schedule_contraction
from kscript.ir.nodes import For, LoopKind, Unravel


def schedule_kernel(plan: Planner) -> None:
    widen_totals(plan)
    hoist_invariants(plan)
    inline_producers(plan)
    merge_rows(plan)
    strip_pipelines(plan)
    _schedule_body(plan, None, threads=True)


def _schedule_body(plan: Planner, parent: str | None, threads: bool) -> None:
    """Schedule each statement of a loop, or of the kernel. A rule may part a nest into several, to be seen again."""
    while True:
        body = plan.loop(parent).body if parent else plan.sch.function.body
        while len(body) == 1 and isinstance(body[0], Unravel):
            body = body[0].body
        waiting = (stmt for stmt in body if any(block.name not in plan.done for block in blocks_in([stmt])))
        if (stmt := next(waiting, None)) is None:
            return
        others = set(plan.blocks()) - {block.name for block in blocks_in([stmt])}
        if not isinstance(stmt, For):
            mark_loops(plan, (stmt,), threads)
        elif _schedule_nest(plan, plan.nest(stmt.name), threads):
            continue
        plan.done |= set(plan.blocks()) - others


def _schedule_nest(plan: Planner, nest: Nest, threads: bool) -> bool:
    """Returns whether the nest was only rearranged, and is to be seen again."""
    if not is_marked(nest):
        with plan.all_or_nothing():
            return independent_first(plan, nest) or _apply_rule(plan, nest, threads)
    mark_loops(plan, (nest.loop,), threads)
    return False


def _apply_rule(plan: Planner, nest: Nest, threads: bool) -> bool:
    descend = partial(_schedule_body, plan)
    rows = list(takewhile(nest.is_independent, nest.chain))
    if not rows:
        if not nest.reduces(nest.loop):
            _run_in_order(plan, nest, threads)
        elif inner := reduce_along(plan, nest, threads):
            _schedule_body(plan, inner, threads and not _has_threads(plan, inner))
        return False
    ways = [way for site in nest.sites if (way := find_contraction(plan, nest, site))]
    if ways and len(nest.sites) == 1:
        if is_prepacked(plan, ways[0]):
            schedule_prepacked(plan, nest, ways[0], threads)
        else:
            schedule_contraction(plan, nest, ways[0], threads)
        return False
    if ways:
        return part_contractions(plan, nest, rows, ways, threads, descend)
    if len(rows) == len(nest.chain) and not nest.children:
        schedule_map(plan, nest, rows, threads)
        return False
    return schedule_rows(plan, nest, rows, threads, descend)


def _has_threads(plan: Planner, loop: str) -> bool:
    return any(level.kind is LoopKind.PARALLEL for level in plan.nest(loop).sites[0].path)


def _run_in_order(plan: Planner, nest: Nest, threads: bool) -> None:
    """A loop that seems to carry a dependence. The exact test may still clear it."""
    name = nest.loop.name
    if len(nest.loops) == 1:
        mark_loops(plan, (nest.loop,), threads)
    else:
        is_shared = threads and is_worth_threads(nest) and plan.attempt("parallel", name)
        _schedule_body(plan, name, threads and not is_shared)
