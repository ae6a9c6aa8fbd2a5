"""Picks a rule for each loop nest from the way it accesses memory."""

from collections.abc import Sequence
from itertools import takewhile

from kscript.analysis.accesses import uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.races import dependent_loops
from kscript.analysis.touches import jumps_out
from kscript.auto.contractions import Contraction, find_contraction, schedule_contraction
from kscript.auto.fusion import independent_first, inline_producers, is_marked, merge_rows, strip_pipelines
from kscript.auto.lanes import by_stride, crossing_loop, flat_suffix, is_worth_threads, run_across, transpose
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import (
    SCATTERED,
    USUAL_EXTENT,
    distance,
    is_contiguous,
    is_window,
    lane_cost,
    mentions,
    operations,
    step,
)
from kscript.auto.planner import ENOUGH_TASKS, Planner
from kscript.auto.reductions import reduce_along, reduce_columns, widen_totals
from kscript.ir.nodes import Block, Body, For, LoopKind, Unravel, While
from kscript.ir.traverse import bodies, find

_ROWS_PER_TASK = 96  # of a kernel that multiplies matrices row by row
_INTERLEAVED_ROWS = 4
_STRIP_BYTES = 2048


def schedule_kernel(plan: Planner) -> None:
    widen_totals(plan)
    inline_producers(plan)
    merge_rows(plan)
    strip_pipelines(plan)
    _schedule_body(plan, None, threads=True)


def _outermost_loops(body: Body) -> list[For]:
    return [
        loop
        for stmt in body
        for loop in (
            [stmt] if isinstance(stmt, For) else [lp for part in bodies(stmt) for lp in _outermost_loops(part)]
        )
    ]


def _schedule_body(plan: Planner, parent: str | None, threads: bool) -> None:
    """Schedule each statement of a loop, or of the kernel. A rule may part a nest into several, to be seen again."""
    while True:
        body = plan.loop(parent).body if parent else plan.sch.function.body
        while len(body) == 1 and isinstance(body[0], Unravel):
            body = body[0].body
        waiting = (stmt for stmt in body if any(block.name not in plan.done for block in find(Block, [stmt])))
        if (stmt := next(waiting, None)) is None:
            return
        others = set(plan.blocks()) - {block.name for block in find(Block, [stmt])}
        if not isinstance(stmt, For):
            _mark_loops(plan, (stmt,), threads)
        elif _schedule_nest(plan, plan.nest(stmt.name), threads):
            continue
        plan.done |= set(plan.blocks()) - others


def _schedule_nest(plan: Planner, nest: Nest, threads: bool) -> bool:
    """Returns whether the nest was only rearranged, and is to be seen again."""
    if not is_marked(nest):
        with plan.all_or_nothing():
            return independent_first(plan, nest) or _apply_rule(plan, nest, threads)
    _mark_loops(plan, (nest.loop,), threads)
    return False


def _mark_loops(plan: Planner, body: Body, threads: bool, lanes: bool = True) -> None:
    """Leave the loops as they are, and give threads to the outermost and vectors to the innermost that allow it."""
    for loop in _outermost_loops(body):
        inner = find(For, loop.body)
        kinds = {each.kind for each in (loop, *inner)}
        is_free, has_threads = loop.kind is LoopKind.SERIAL, LoopKind.PARALLEL in kinds
        if threads and is_free and inner and not has_threads and plan.attempt("parallel", loop.name):
            has_threads = True
        elif lanes and is_free and not inner and _has_contiguous_accesses(plan, loop):
            plan.attempt("vectorize", loop.name)
        if loop.kind is not LoopKind.VECTORIZED:
            _mark_loops(plan, loop.body, threads and not has_threads, lanes)


def _has_contiguous_accesses(plan: Planner, loop: For) -> bool:
    uses = (use for uses in uses_by_buffer(hoist_inits(plan.sch.function)).values() for use in uses)
    moving = [use for use in uses if use.touch.buffer.scope != "local" and mentions(use, loop.var)]
    return bool(moving) and all(lane_cost(use, loop.var) < SCATTERED for use in moving) and not jumps_out(loop.body)


def _apply_rule(plan: Planner, nest: Nest, threads: bool) -> bool:
    rows = list(takewhile(nest.is_independent, nest.chain))
    if not rows:
        if not nest.reduces(nest.loop):
            _run_in_order(plan, nest, threads)
        elif inner := reduce_along(plan, nest, threads):
            _schedule_body(plan, inner, threads and not _has_threads(plan, inner))
        return False
    ways = [way for site in nest.sites if (way := find_contraction(plan, nest, site))]
    if ways and len(nest.sites) == 1:
        schedule_contraction(plan, nest, ways[0], threads)
        return False
    if ways:
        return _part_contractions(plan, nest, rows, ways, threads)
    if len(rows) == len(nest.chain) and not nest.children:
        _map(plan, nest, rows, threads)
        return False
    return _rows_of_loops(plan, nest, rows, threads)


def _has_threads(plan: Planner, loop: str) -> bool:
    return any(level.kind is LoopKind.PARALLEL for level in plan.nest(loop).sites[0].path)


def _run_in_order(plan: Planner, nest: Nest, threads: bool) -> None:
    """A loop that seems to carry a dependence. The exact test may still clear it."""
    name = nest.loop.name
    if len(nest.loops) == 1:
        _mark_loops(plan, (nest.loop,), threads)
    else:
        is_shared = threads and is_worth_threads(nest) and plan.attempt("parallel", name)
        _schedule_body(plan, name, threads and not is_shared)


def _part(plan: Planner, blocks: Sequence[str], depth: int) -> None:
    """Give each of `blocks` its own copy of its loops from `depth` inwards."""
    for block in blocks:
        plan.separate(block, depth)


def _outer_count(plan: Planner, nest: Nest) -> int:
    return plan.loops_of(nest.sites[0].block.name).index(nest.loop.name)


def _part_contractions(plan: Planner, nest: Nest, rows: list[For], ways: list[Contraction], threads: bool) -> bool:
    """Each contraction needs loops of its own. Where rows pass through several stages, they do so a task at a time."""
    blocks, depth = [way.site.block.name for way in ways], _outer_count(plan, nest)
    has_stages = sum(len(site.path) > nest.depth + len(rows) for site in nest.sites) > 1
    shares_rows = all(rows[-1] in (way.rows, *way.spatial) and rows[-1] is not way.columns for way in ways)
    if threads and has_stages and shares_rows and len(rows) == len(nest.chain):
        size = plan.knob(f"{blocks[0]}.task_rows", _ROWS_PER_TASK, (24, 48, 192))
        is_tiled = any(rows[-1] is way.rows for way in ways)
        if plan.at_least(volume(rows), 4 * size if is_tiled else ENOUGH_TASKS):
            last = plan.sch.split(rows[-1].name, size)[0] if is_tiled else rows[-1].name
            _part(plan, blocks, depth + len(rows))
            _schedule_body(plan, last, threads=False)
            plan.spread([*names(rows[:-1]), last])
            return False
    _part(plan, blocks, depth)
    return True


def _best_lanes(nest: Nest, loops: Sequence[For]) -> For:
    """The loop to run across a vector: the cheapest for memory, unless it is too short to fill one."""

    def cost(loop: For) -> float:
        extent = extent_of(loop).constant
        filled = 1.0 if extent is None else min(max(extent, 1) / SCATTERED, 1.0)
        return (nest.lane_cost(loop) + nest.work() / 2) / filled

    movable = [loop for n, loop in enumerate(loops) if is_box(loops[n:]) or loop is loops[-1]]
    written = {
        loop for loop in loops for access in nest.arrays if access.touch.writes and is_contiguous(access, loop.var)
    }
    return min(reversed(movable), key=lambda loop: (cost(loop), loop not in written))


def _map(plan: Planner, nest: Nest, loops: list[For], threads: bool) -> None:
    """Every loop is independent."""
    order = by_stride(nest, loops)
    own = [loop for site in nest.sites for loop in find(For, site.block.body)]
    if own and not any(find(While, site.block.body) for site in nest.sites):
        # Loops over data inside a block differ in length from one iteration to the next.
        if threads:
            plan.spread(names(loops))
        _mark_loops(plan, tuple(site.block for site in nest.sites), False)
        return
    vector = order[-1] if len(flat_suffix(nest, order)) > 1 else _best_lanes(nest, loops)
    crossing = crossing_loop(nest, loops, vector)
    if crossing and all((extent_of(loop).constant or SCATTERED) >= SCATTERED for loop in (vector, crossing)):
        transpose(plan, nest, loops, vector, crossing, threads)
        return
    short = [loop for loop in order[order.index(vector) + 1 :] if extent_of(loop).constant in range(SCATTERED)]
    if short:
        depth = _outer_count(plan, nest)
        plan.sch.reorder(*names(loop for loop in loops if loop not in short), *names(short))
        nest = plan.nest(plan.loops_of(nest.sites[0].block.name)[depth])
        loops, vector = nest.chain[: -len(short)], nest.loops[vector.var]
    run_across(plan, nest, loops, vector, threads)


def _inner_lane_cost(plan: Planner, nest: Nest, rows: Sequence[For]) -> float:
    """The cost of running each block's best inner loop across the lanes, or one lane where none can."""
    total = 0.0
    for site in nest.sites:
        arrays = [access for access in nest.arrays if access.site is site]
        work = operations(site.block.body) / 2
        options = [SCATTERED * (work + len(arrays) / 2)]
        for loop in nest.loops_of(site)[len(rows) :]:
            if not nest.is_ordered(loop) or loop.var not in dependent_loops(
                hoist_inits(nest.function), LoopKind.VECTORIZED, False
            ):
                extent = extent_of(loop).constant or USUAL_EXTENT
                waste = (-(-extent // SCATTERED) + 2 * nest.reduces(loop)) * SCATTERED / extent
                options.append((work + sum(lane_cost(access, loop.var) for access in arrays)) * waste)
        total += nest.repeats(site) * min(options)
    return total


def _rows_of_loops(plan: Planner, nest: Nest, rows: list[For], threads: bool) -> bool:
    """Independent rows with loops inside. Vectors can run along those loops, or across the rows."""
    vector = _best_lanes(nest, rows)
    inner = [loop for loop in nest.loops.values() if loop not in rows]
    is_uniform = is_box([vector, *inner]) or all(vector.var not in extent_of(loop).variables for loop in inner)
    extent = extent_of(vector).constant
    filled = 1.0 if extent is None else min(max(extent, 1) / SCATTERED, 1.0)
    across = (nest.lane_cost(vector) + nest.work() / 2) / filled
    is_across = is_uniform and across <= _inner_lane_cost(plan, nest, rows)
    if (
        is_uniform
        and not is_across
        and all(extent_of(loop).constant is None for loop in inner)
        and nest.work(nest.loops.values()) > 2 * SCATTERED
    ):
        is_across = not plan.at_least(extent_of(inner[-1]), SCATTERED - 1)
    strided = [access for access in nest.arrays if lane_cost(access, vector.var) == SCATTERED]
    if is_across and not (
        strided and all(map(nest.is_ordered, inner)) and nest.work(nest.loops.values()) < 2 * SCATTERED
    ):
        return _across_rows(plan, nest, rows, vector, threads)
    order = by_stride(nest, rows)
    if order != rows:
        plan.sch.reorder(*names(order))
    tasks, last = names(order), order[-1].name
    is_shared = (
        threads and is_worth_threads(nest) and (all(map(nest.is_ordered, inner)) or plan.has_tasks(volume(rows)))
    )
    if len(inner) == 1 and is_uniform and nest.is_ordered(inner[0]) and is_box(order):
        # One row waits on its own last result, so several take turns.
        tasks[-1], row = plan.sch.split(last, plan.knob(f"{last}.rows", _INTERLEAVED_ROWS, (1, 2, 8)))
        plan.sch.reorder(inner[0].name, row)
        plan.sch.unroll(row)
    else:
        _schedule_body(plan, last, threads and not is_shared)
    if is_shared:
        plan.spread(tasks)
    return False


def _across_rows(plan: Planner, nest: Nest, rows: list[For], vector: For, threads: bool) -> bool:
    inner = [loop for loop in nest.loops.values() if loop not in rows]
    descents = [
        loop
        for loop in inner
        for access in nest.arrays
        if is_contiguous(access, vector.var)
        and step(access, loop.var) is not None
        and distance(access, loop.var) >= USUAL_EXTENT
        and not any(is_window(index) for index in access.over_axes.indices)
    ]
    # A vector that runs down the columns of a large array would use little of each page that it touches.
    if not descents or not plan.at_least(extent_of(descents[0]), 16):
        run_across(plan, nest, rows, vector, threads)
    elif any(map(nest.is_ordered, inner)):
        if len(inner) > 1 and nest.children[1:]:
            run_across(plan, nest, rows, vector, threads)
            return False
        others = names(loop for loop in rows if loop is not vector)
        strip, lanes = plan.sch.split(vector.name, _STRIP_BYTES // nest.element_bytes)
        plan.sch.reorder(*others, strip, *names(inner), lanes)
        plan.sch.vectorize(lanes)
        if threads:
            plan.spread([*others, strip])
    elif nest.children:
        groups = [find(Block, [stmt]) for stmt in nest.chain[-1].body if isinstance(stmt, For)]
        _part(plan, [block.name for group in groups for block in group], _outer_count(plan, nest))
        return True
    else:
        reduce_columns(plan, nest, rows, vector, threads)
    return False
