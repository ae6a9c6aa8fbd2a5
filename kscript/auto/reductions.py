"""Loops that reduce. Long ones go in blocks, which gives threads their work and keeps float sums accurate."""

from collections.abc import Sequence
from itertools import takewhile

from kscript.analysis.accesses import accesses
from kscript.analysis.inits import reduction_loops
from kscript.analysis.sites import sites
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly, product
from kscript.auto.lanes import by_stride, flat_suffix, is_worth_threads, unroll_inside, unroll_scalars
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import SCATTERED, mentions
from kscript.auto.planner import ENOUGH_TASKS, TASK_OPERATIONS, Planner
from kscript.ir.nodes import For
from kscript.schedule.caches import total_type

LONG = 1 << 15
_BLOCK_ELEMENTS = 1 << 13
_BLOCK_ROWS = 128
_STRIP_BYTES = 1 << 13
_ROWS_AT_ONCE = 4
_SHORT_VECTORS = 16


def sums_floats(nest: Nest) -> bool:
    updates = (access.touch.update for access in nest.accesses)
    return any(update and update.reducer == "add" and update.cells[0].dtype.is_float for update in updates)


def _counts_integers(nest: Nest) -> bool:
    """Whether its totals are single integers, which come out the same in whatever order threads join them."""
    totals = [access.touch.update for access in nest.accesses if access.touch.update]
    return len(nest.loops) == 1 and all(len(each.cells) == 1 and each.cells[0].dtype.is_integer for each in totals)


def widen_totals(plan: Planner) -> None:
    """Keep sums of 16-bit floats in float32."""
    for site in sites(plan.sch.function):
        for update in {access.touch.update: None for access in accesses(site) if access.touch.private_depth is None}:
            if update and update.cells[0].dtype.bits == 16 and total_type(update) is not update.cells[0].dtype:
                plan.attempt("cache_write", site.block.name, update.cells[0].buffer.name, "local")


def _finish_totals(plan: Planner, blocks: Sequence[str]) -> None:
    """The blocks that combine partial results have little to do."""
    for name in blocks:
        if not plan.loops_of(name):
            continue
        *around, last = plan.loops_of(name)
        nest = plan.nest(around[-1] if around and plan.loop(around[-1]).body == (plan.loop(last),) else last)
        order = names(by_stride(nest, nest.chain))
        if order != names(nest.chain):
            plan.attempt("reorder", *order)
        plan.attempt("vectorize", plan.loops_of(name)[-1])
        plan.done.add(name)


def _reducing_blocks(nest: Nest, loop: For) -> list[str]:
    return [site.block.name for site in nest.sites if loop.var in reduction_loops(site)]


def _scatter(plan: Planner, nest: Nest, threads: bool) -> None:
    """A histogram: each task fills a table of its own, if the tables are small beside the input."""
    tables = {access.touch.buffer: None for access in nest.arrays if access.touch.update}
    cells = sum((product([to_poly(length) for length in table.shape]) for table in tables), Poly.of(0))
    deepest = max(map(nest.loops_of, nest.sites), key=len)
    updates = volume(deepest if is_box(deepest) else deepest[:1])
    if threads and plan.at_least(updates - cells * (4 * ENOUGH_TASKS), LONG):
        with plan.all_or_nothing():
            parts, within = plan.sch.split(nest.loop.name, [ENOUGH_TASKS, None])
            plan.sch.rfactor(parts, 0)
            plan.sch.parallel(parts)
            if not nest.is_independent(nest.chain[-1]):
                unroll_scalars(plan, nest, within if len(nest.chain) == 1 else nest.chain[-1].name)
            _finish_totals(plan, _reducing_blocks(nest, nest.loop))


def _in_blocks(plan: Planner, nest: Nest, loops: list[str], per_step: int, threads: bool) -> list[str]:
    """Give partial results to blocks of the outermost loop that is long enough. Returns the loops of one block."""
    sch, totals = plan.sch, _reducing_blocks(nest, nest.loop)
    long_enough = (n for n, name in enumerate(loops[:-1]) if plan.at_least(extent_of(plan.loop(name)), _BLOCK_ROWS))
    at = next(long_enough, len(loops) - 1)
    is_exact = _counts_integers(nest)
    size = min(_BLOCK_ELEMENTS, max(4 * TASK_OPERATIONS // per_step, 1)) * (4 if is_exact else 1)
    size = 1 << size.bit_length() - 1 if at == len(loops) - 1 and not nest.children else _BLOCK_ROWS // ENOUGH_TASKS
    blocks, inner = sch.split(loops[at], plan.knob(f"{totals[0]}.block", size, (16, 256, 2048, 32768)))
    if at:
        sch.reorder(blocks, *loops[:at])
    if is_exact:
        for block in totals:
            sch.atomic(block)
    else:
        sch.rfactor(blocks, 0)
        _finish_totals(plan, totals)
    if threads:
        sch.parallel(blocks)
    return [*loops[:at], inner, *loops[at + 1 :]]


def reduce_along(plan: Planner, nest: Nest, threads: bool) -> str | None:
    """Schedule a nest whose outermost loop reduces. Returns a loop whose inside is still to be scheduled."""
    loops = list(takewhile(nest.reduces, nest.chain))
    updates = [access for access in nest.arrays if access.touch.update]
    if nest.scatters or any(mentions(update, loop.var) for update in updates for loop in loops):
        _scatter(plan, nest, threads)
        return None
    if not is_box(loops):
        loops = loops[:1]
    inner = [loop for loop in nest.loops.values() if loop not in loops]
    is_innermost = all(extent_of(loop).constant in range(SCATTERED) for loop in inner) and not nest.loops_over_data
    if inner and is_innermost:
        unroll_inside(plan, nest, loops)
    order = by_stride(nest, loops)
    if order != loops:
        plan.sch.reorder(*names(order))
    flat = order[-1:] if inner else flat_suffix(nest, order)
    remaining = [*names(order[: -len(flat)]), plan.sch.fuse(*names(flat)) if flat[1:] else flat[0].name]
    per_step, threads = nest.work(loops), threads and is_worth_threads(nest)
    enough = max(8 * LONG // max(per_step, 8), 2) if threads else LONG
    if threads and any(not is_box([*loops, loop]) for loop in inner):  # The other side of a triangle is as long.
        enough = min(enough, _BLOCK_ROWS)
    if (threads or sums_floats(nest)) and _reducing_blocks(nest, nest.loop):
        if plan.at_least(volume(loops), enough, threads):
            with plan.all_or_nothing():
                remaining = _in_blocks(plan, nest, remaining, per_step, threads)
    if inner and not is_innermost:
        return remaining[-1]
    if not plan.unroll_if_short(remaining[-1], 3):
        vectorize_sum(plan, nest, remaining[-1], is_repeated=nest.depth > 0 or len(remaining) > 1)
    return None


def vectorize_sum(plan: Planner, nest: Nest, loop: str, is_repeated: bool) -> None:
    """A long loop keeps several registers of partial results, but a short one would spend its time on joining them."""
    if is_repeated and extent_of(plan.loop(loop)).constant is None and is_short(plan, nest, plan.loop(loop)):
        loop = plan.sch.split(loop, plan.lanes(nest.element_bytes))[1]
    plan.attempt("vectorize", loop)


def is_short(plan: Planner, nest: Nest, loop: For) -> bool:
    return not plan.at_least(extent_of(loop), _SHORT_VECTORS * plan.lanes(nest.element_bytes) + 1)


def reduce_columns(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, threads: bool) -> None:
    """A reduction across the rows of an array: a few rows at a time are added to a strip of results."""
    sch, name = plan.sch, nest.sites[0].block.name
    others = names(loop for loop in by_stride(nest, loops) if loop is not vector)
    *outer, rows = by_stride(nest, nest.chain[len(loops) :])
    strip, lanes = sch.split(
        vector.name, plan.knob(f"{name}.strip", _STRIP_BYTES // nest.element_bytes, (256, 1024, 4096))
    )
    at_once = plan.knob(f"{name}.rows", _ROWS_AT_ONCE, (1, 2, 8))
    is_tall = plan.at_least(extent_of(rows), 2 * _BLOCK_ROWS)
    *blocks, group, row = sch.split(rows.name, [None, _BLOCK_ROWS // at_once, at_once] if is_tall else [None, at_once])
    sch.reorder(*blocks, *others, strip, *names(outer), group, lanes, row)
    if blocks:
        sch.rfactor(blocks[0], 0)
        _finish_totals(plan, _reducing_blocks(nest, rows))
    sch.unroll(row)
    sch.vectorize(lanes)
    if threads and is_worth_threads(nest):
        plan.spread([*blocks, *others, strip])
