"""Independent rows with loops inside. Vectors can run along those loops, or across the rows."""

from collections.abc import Sequence

from kscript.analysis.accesses import Access
from kscript.analysis.inits import hoist_inits
from kscript.analysis.races import dependent_loops
from kscript.analysis.regions import window_of
from kscript.analysis.rewrite import blocks_in, loops_in
from kscript.arith.convert import to_poly
from kscript.auto.contractions import Contraction
from kscript.auto.lanes import (
    best_lanes,
    by_stride,
    cost_across,
    flat_suffix,
    is_worth_threads,
    run_across,
)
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
from kscript.auto.planner import ENOUGH_TASKS, Descend, Planner
from kscript.auto.prepacked import is_prepacked, prepacked_task_rows
from kscript.auto.reductions import LONG, is_short, reduce_columns, sums_floats, vectorize_sum
from kscript.auto.turning import suits_turning, turn_rows
from kscript.ir.nodes import For, LoopKind
from kscript.ir.traverse import variables

_TASK_ROWS = 96  # of a kernel that multiplies matrices row by row
_INTERLEAVED_ROWS = 4
_STAGED_ROWS = 8
_STRIP_BYTES = 2048
_HEAVY_OPERATIONS = 16
_FEWEST_DESCENDED_ROWS = 16


def part_contractions(
    plan: Planner, nest: Nest, rows: list[For], ways: list[Contraction], threads: bool, descend: Descend
) -> bool:
    """Each contraction needs loops of its own. Where rows pass through several stages, they do so a task at a time."""
    blocks, last = [way.site.block.name for way in ways], rows[-1]
    made = {access.touch.buffer for access in nest.arrays if access.touch.writes} & {*nest.function.temporaries}
    passed = made & {access.touch.buffer for access in nest.arrays if not access.touch.writes}
    has_stages = bool(passed) or sum(any(axis.kind == "R" for axis in site.block.axes) for site in nest.sites) > 1
    if threads and has_stages and len(rows) == len(nest.chain) and all(way.columns not in rows for way in ways):
        is_tiled = any(last is way.rows for way in ways)
        size = prepacked_task_rows(ways[0]) if all(is_prepacked(plan, way) for way in ways) else _TASK_ROWS
        size = plan.knob(f"{blocks[0]}.task_rows", size, (24, 48, 192))
        if plan.at_least(volume(rows), 4 * size if is_tiled else ENOUGH_TASKS):
            task = plan.sch.split(last.name, size)[0] if is_tiled else last.name
            for block in blocks:
                plan.separate(block, nest.outer_loops + len(rows))
            descend(task, False)
            plan.spread([*names(rows[:-1]), task])
            return False
    for block in blocks:
        plan.separate(block, nest.outer_loops)
    return True


def _cost_along(nest: Nest, rows: Sequence[For]) -> float:
    """The cost with each block's best inner loop across the lanes, or with one lane where none can be."""
    has_order = any(map(nest.is_ordered, nest.loops.values()))
    serial = dependent_loops(hoist_inits(nest.function), LoopKind.VECTORIZED, False) if has_order else set()
    total = 0.0
    for site in nest.sites:
        arrays = [access for access in nest.arrays if access.site is site]
        work = operations(site.block.body) / 2
        options = [SCATTERED * (work + len(arrays) / 2)]
        for loop in nest.loops_of(site)[len(rows) :]:
            if loop.var not in serial:
                extent = extent_of(loop).constant or USUAL_EXTENT
                waste = (-(-extent // SCATTERED) + 2 * nest.reduces(loop)) * SCATTERED / extent
                options.append((work + sum(lane_cost(access, loop.var) for access in arrays)) * waste)
        total += nest.repeats(site) * min(options)
    return total


def _suits_across(nest: Nest, rows: list[For], inner: list[For], vector: For) -> bool:
    moving = [loop for loop in inner if vector.var in variables(loop.start, loop.stop)]
    if nest.loops_over_data or not all(window_of(to_poly(loop.start), to_poly(loop.stop)) for loop in moving):
        return False
    if moving:  # Lowering makes such a window's accesses follow the lanes, as they followed its own loop.
        moved = [(access, loop) for loop in (*moving, vector) for access in nest.arrays if mentions(access, loop.var)]
        return all(is_contiguous(access, loop.var) for access, loop in moved)
    is_heavy = nest.work(nest.loops.values()) > _HEAVY_OPERATIONS
    if all(map(nest.is_ordered, inner)) and not is_heavy:
        return all(lane_cost(access, vector.var) < SCATTERED for access in nest.arrays)
    is_fused = len(flat_suffix(nest, by_stride(nest, rows))) > 1
    if cost_across(nest, vector, is_fused) <= _cost_along(nest, rows):
        return True
    return is_heavy and all(extent_of(loop).constant in range(SCATTERED) for loop in inner)


def _shares_operand(nest: Nest, rows: For, inner: For) -> bool:
    return any(mentions(access, inner.var) and not mentions(access, rows.var) for access in nest.arrays)


def _interleaves(nest: Nest, rows: list[For], inner: list[For]) -> bool:
    """Whether rows should take turns in their one loop: each waits on its last result, or all share an operand."""
    if len(inner) > 1 or not is_box([*rows, *inner]):
        return False
    read = [access for access in nest.arrays if mentions(access, inner[0].var)]
    shares = _shares_operand(nest, rows[-1], inner[0])
    is_product = nest.reduces(inner[0]) and shares and all(is_contiguous(access, inner[0].var) for access in read)
    return nest.is_ordered(inner[0]) or (is_product and nest.work(nest.loops.values()) <= _HEAVY_OPERATIONS)


def _interleave(plan: Planner, nest: Nest, rows: list[For], inner: For) -> list[str]:
    """Take a few rows at a time, or a square of dot products. Returns the loops that are left outside."""
    is_product, tasks, members = not nest.is_ordered(inner), names(rows), []
    counts = [_INTERLEAVED_ROWS]
    if is_product and len(rows) > 1 and _shares_operand(nest, rows[-2], inner):
        counts.insert(0, plan.target.vector_registers // (2 * _INTERLEAVED_ROWS))
    for at, count in enumerate(counts, -len(counts)):
        tasks[at], member = plan.sch.split(tasks[at], plan.knob(f"{tasks[at]}.rows", count, (1, 2, 8)))
        members.append(member)
    plan.sch.reorder(*tasks[-len(counts) :], inner.name, *members)
    for member in members:
        plan.sch.unroll(member)
    if is_product:
        vectorize_sum(plan, nest, inner.name, is_repeated=True)
    return tasks


def _waits_on_short_sums(plan: Planner, nest: Nest, rows: list[For]) -> bool:
    if len(rows) < len(nest.chain) or len(nest.chain[-1].body) < 2 or any(map(nest.is_ordered, nest.children)):
        return False
    if any(loops_in(child.body) for child in nest.children) or extent_of(rows[-1]).constant in range(2 * _STAGED_ROWS):
        return False
    sums = [child for child in nest.children if nest.reduces(child)]
    return bool(sums) and is_short(plan, nest, sums[0])


def _stage_by_stage(plan: Planner, nest: Nest, rows: str) -> str:
    """Take a group of rows through each stage together, so that their waits overlap. Returns the loop over groups."""
    if (size := plan.knob(f"{rows}.group", _STAGED_ROWS, (1, 4, 15))) == 1:
        return rows
    groups, _ = plan.sch.split(rows, size)
    for stage in nest.chain[-1].body:
        if len(blocks := blocks_in([stage])) == 1:
            plan.separate(blocks[0].name, nest.outer_loops + len(nest.chain))
    return str(groups)


def schedule_rows(plan: Planner, nest: Nest, rows: list[For], threads: bool, descend: Descend) -> bool:
    """Returns whether the nest was only parted."""
    sch, order = plan.sch, by_stride(nest, rows)
    vector = order[-1] if flat_suffix(nest, order)[1:] else best_lanes(nest, rows)
    inner = [loop for loop in nest.loops.values() if loop not in rows]
    if suits_turning(plan, nest, order, inner):
        turn_rows(plan, nest, order, threads)
        return False
    if _suits_across(nest, rows, inner, vector):
        return _across(plan, nest, rows, inner, vector, threads)
    if order != rows:
        sch.reorder(*names(order))
    tasks, is_serial = names(order), all(map(nest.is_ordered, inner))
    is_shared = threads and is_worth_threads(nest) and (is_serial or plan.has_tasks(volume(rows)))
    is_long = (
        not is_serial and len(inner) == 1 and sums_floats(nest) and plan.at_least(extent_of(inner[0]), LONG, False)
    )
    if _interleaves(nest, order, inner) and not is_long and (is_shared or is_serial or not threads):
        tasks = _interleave(plan, nest, order, inner[0])
    else:
        if _waits_on_short_sums(plan, nest, order):
            tasks[-1] = _stage_by_stage(plan, nest, tasks[-1])
        descend(tasks[-1], threads and not is_shared)
    if is_shared:
        plan.spread(tasks)
    return False


def _descends(access: Access, loop: For, vector: For) -> bool:
    """Whether `loop` goes down the columns of an array, so that a vector uses little of each page that it touches."""
    is_far = step(access, loop.var) is not None and distance(access, loop.var) >= USUAL_EXTENT
    return (
        is_far and 0 < lane_cost(access, vector.var) < SCATTERED and not any(map(is_window, access.over_axes.indices))
    )


def _across(plan: Planner, nest: Nest, rows: list[For], inner: list[For], vector: For, threads: bool) -> bool:
    descent = next((loop for loop in inner for access in nest.arrays if _descends(access, loop, vector)), None)
    has_order = any(map(nest.is_ordered, inner))
    if (
        descent is None
        or (has_order and nest.children[1:])
        or not plan.at_least(extent_of(descent), _FEWEST_DESCENDED_ROWS)
    ):
        run_across(plan, nest, rows, vector, threads)
    elif has_order:
        others = names(loop for loop in rows if loop is not vector)
        strip, lanes = plan.sch.split(vector.name, _STRIP_BYTES // nest.element_bytes)
        plan.sch.reorder(*others, strip, *names(inner), lanes)
        plan.sch.vectorize(lanes)
        if threads:
            plan.spread([*others, strip])
    elif nest.children:
        for block in blocks_in(nest.children):
            plan.separate(block.name, nest.outer_loops)
        return True
    else:
        reduce_columns(plan, nest, rows, vector, threads)
    return False
