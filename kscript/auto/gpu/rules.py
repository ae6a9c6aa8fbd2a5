"""Picks a rule for each loop nest. Whatever no rule takes gets a thread for each outer iteration, or else just one."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import takewhile

from kscript.arith.poly import Poly
from kscript.auto.fusion import independent_first, inline_producers, is_marked, merge_rows
from kscript.auto.gpu.attention import fuse_attention
from kscript.auto.gpu.binding import THREADS, across_threads, box_among, fused, lanes_for, rows_are_aligned, threads_for
from kscript.auto.gpu.contractions import contract_in_pieces, find_contraction, schedule_contraction
from kscript.auto.gpu.maps import coalescing_order, thread_for_each, transposes
from kscript.auto.gpu.reductions import (
    columns_in_pieces,
    is_long,
    is_scatter,
    reduce_in_pieces,
    scatter,
    scatter_into_copies,
    total_of_rows,
)
from kscript.auto.lanes import flat_suffix
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import lane_cost
from kscript.auto.planner import Planner
from kscript.auto.reductions import widen_totals
from kscript.ir.launches import MOST_THREADS, WARP
from kscript.ir.nodes import Block, For, LoopKind, Unravel
from kscript.ir.traverse import find
from kscript.lower.gpu.resident import MOST_CELLS

_RECOMPUTED_OPERATIONS = 200  # A GPU computes much in the time that it takes to store a cell and read it again.
_LONG_ROW = 512
_SHORT_ROW = 16
_WARP_ROW = 2048  # Below it, only the threads of a single warp have several loads in flight each.
_ROW_THREADS = 128
_ROW_LENGTHS = (_SHORT_ROW - 1, 256, 1024, 2048, 4096, 8192, 16384)  # the longest of each class, found in 3 questions
_USUAL_ROW = 4096
_BYTES_IN_FLIGHT = 64  # for each thread
_LONG_COLUMN = 64
_TALL = 1024  # rows, beyond half as many as there are columns
_COLUMN_WARPS = 16
_ENOUGH_THREADS = 1 << 16
_ONE_BLOCK_WORK = 8192  # iterations for which a barrier costs less than a launch
_WARPS = 4  # in a block where each has a row


def schedule_for_gpu(plan: Planner) -> None:
    widen_totals(plan)
    inline_producers(plan, _RECOMPUTED_OPERATIONS)
    merge_rows(plan)
    _schedule_body(plan, None)


def _statements(plan: Planner, parent: str | None) -> list[For]:
    body = plan.loop(parent).body if parent else plan.sch.function.body
    while len(body) == 1 and isinstance(body[0], Unravel):
        body = body[0].body
    return [stmt for stmt in body if isinstance(stmt, For)]


def _schedule_body(plan: Planner, parent: str | None) -> None:
    """Make launches of the loops in the kernel, or in a loop of the host. A rule may part a nest, to be seen again."""
    while True:
        waiting = (loop for loop in _statements(plan, parent) if not plan.done >= set(_blocks(loop)))
        if (loop := next(waiting, None)) is None:
            return
        with plan.all_or_nothing():
            if not _schedule_nest(plan, plan.nest(loop.name)):
                plan.done.update(_blocks(loop))
            continue
        plan.attempt("parallel", loop.name)
        plan.done.update(_blocks(loop))


def _blocks(loop: For) -> list[str]:
    return [block.name for block in find(Block, [loop])]


def _schedule_nest(plan: Planner, nest: Nest) -> bool:
    """Like the rules that it picks from, returns whether blocks of the nest are still to be seen."""
    if fuse_attention(plan, nest):
        return False
    if any(loop.kind is LoopKind.THREAD for loop in nest.loops.values()) or nest.loop.kind is LoopKind.PARALLEL:
        return False
    if is_marked(nest):
        if nest.loop.kind is LoopKind.SERIAL:
            plan.sch.parallel(nest.loop.name)
        return False
    if independent_first(plan, nest):
        return True
    if way := find_contraction(nest):
        if len(nest.sites) > 1:
            with plan.all_or_nothing():
                plan.separate(way.site.block.name, _depth(plan, nest))
                return True
        elif not nest.depth and contract_in_pieces(plan, way):
            return True
        elif schedule_contraction(plan, nest, way):
            return False
    rows = box_among(list(takewhile(nest.is_independent, nest.chain)))
    if not rows:
        return _without_rows(plan, nest)
    if len(rows) < len(nest.chain) or nest.children:
        return _with_rows(plan, nest, rows)
    if not transposes(plan, nest):
        thread_for_each(plan, nest, rows)
    return False


def _depth(plan: Planner, nest: Nest) -> int:
    return plan.loops_of(nest.sites[0].block.name).index(nest.loop.name)


def _without_rows(plan: Planner, nest: Nest) -> bool:
    name = nest.loop.name
    if nest.reduces(nest.loop):
        return _reduction(plan, nest)
    # It seems to carry a dependence, but the exact test may clear it.
    if len(nest.chain) > 1 and (extent_of(nest.chain[1]).constant or WARP) >= WARP:
        with plan.all_or_nothing():
            plan.sch.bind(name, "blockIdx.x")
            across_threads(plan, nest.chain[1].name, threads_for(extent_of(nest.chain[1])))
            return False
    with plan.all_or_nothing():
        plan.sch.bind(across_threads(plan, name, threads_for(extent_of(nest.loop))), "blockIdx.x")
        return False
    inner = [plan.nest(loop.name) for loop in _statements(plan, name)]
    widths = [volume(loops) for each in inner if is_box(loops := [lp for lp in each.chain if not each.is_ordered(lp)])]
    if any(plan.at_least(width, _ONE_BLOCK_WORK) for width in widths):
        _schedule_body(plan, name)
    else:
        _in_one_block(plan, name, THREADS)
    return False


def _reduction(plan: Planner, nest: Nest) -> bool:
    if is_scatter(nest):
        if scatter_into_copies(plan, nest):
            return True
        scatter(plan, nest)
        return False
    loops = box_among(list(takewhile(nest.reduces, nest.chain)))
    if not nest.depth:
        if len(loops) < len(nest.loops) and _row_length(nest, loops) and total_of_rows(plan, nest, loops):
            return True
        if reduce_in_pieces(plan, nest, []):
            return False
        if is_long(plan, nest, loops):  # but cannot be cut into pieces, perhaps because it writes other arrays too
            with plan.all_or_nothing():
                scatter(plan, nest)
                return False
    _in_one_block(plan, nest.loop.name, THREADS)
    return False


def _in_one_block(plan: Planner, name: str, threads: int, is_wide: bool = True, axis: str = "threadIdx.x") -> None:
    """Share a loop's iterations among the threads of a block, or if they must keep their order, those further in."""
    nest = plan.nest(name)
    loops = list(takewhile(lambda loop: not nest.is_ordered(loop), nest.chain))
    inner = [loop for loop in nest.loops.values() if loop not in loops and not nest.is_ordered(loop)]
    is_better_inside = bool(loops) and any(nest.lane_cost(loop) < min(map(nest.lane_cost, loops)) for loop in inner)
    if loops and not is_better_inside:
        with plan.all_or_nothing():
            order = coalescing_order(plan, nest, loops)
            is_innermost = len(order) == len(nest.loops)
            flat = flat_suffix(nest, order) if is_innermost and extent_of(order[-1]).constant is None else order
            lanes = (
                lanes_for(nest, order[-1])
                if is_wide and is_innermost and len(flat_suffix(nest, flat)) == len(flat)
                else 1
            )
            steps = across_threads(plan, fused(plan, names(flat)), threads, lanes, axis)
            if is_innermost and len(flat) == len(nest.loops):
                plan.unroll_if_short(steps, 4)
            return
    for loop in _statements(plan, name):
        _in_one_block(plan, loop.name, threads, is_wide, axis)


def _row_length(nest: Nest, rows: Sequence[For]) -> "For | None":
    """The inner loop for a block's threads to share, if that reads memory better than giving each thread a row."""
    across = min(nest.lane_cost(row) for row in rows if extent_of(row) != 1 or row is rows[-1])
    along, best = 0, None
    for site in nest.sites:
        arrays = [access for access in nest.arrays if access.site is site]
        inner = [loop for loop in nest.loops_of(site)[len(rows) :] if not nest.is_ordered(loop)]
        costs = {loop: sum(nest.repeats(access) * lane_cost(access, loop.var) for access in arrays) for loop in inner}
        if len(nest.loops_of(site)) > len(rows) and not inner:
            return None
        if inner:
            best = min(inner, key=costs.__getitem__)
            along += costs[best]
    return best if along < across else None


def _with_rows(plan: Planner, nest: Nest, rows: list[For]) -> bool:
    """Independent rows with loops inside. Each row gets a thread, a warp or a block, or if they are few, more."""
    along, inner = _row_length(nest, rows), nest.chain[len(rows) :]
    is_one_reduction = (
        not nest.children and all(map(nest.reduces, inner)) and is_box(nest.chain) and not is_scatter(nest)
    )
    if along is None:
        _with_columns(plan, nest, rows, is_one_reduction)
        return False
    length = volume(inner) if is_one_reduction else extent_of(along)
    if len(nest.children) > 1:
        threads = _threads_for_sweeps(plan, nest, length)
    elif not plan.at_least(length, _LONG_ROW):
        threads = WARP if plan.at_least(length, _SHORT_ROW) else 1
    elif not is_one_reduction:
        threads = _ROW_THREADS
    elif _are_few(plan, nest, rows, length):
        if reduce_in_pieces(plan, nest, rows):
            return False
        threads = _ROW_THREADS
    else:
        threads = _ROW_THREADS if plan.at_least(length, _WARP_ROW) else WARP
    may_be_huge = threads == (MOST_THREADS if len(nest.children) > 1 else _ROW_THREADS)
    if may_be_huge and len(nest.sites) > 1 and nest.children and _parted(plan, nest, rows, length):
        return True
    if threads == 1:
        thread_for_each(plan, nest, rows)
    else:
        _block_for_each(plan, nest, rows, along, threads)
    return False


def _threads_for_sweeps(plan: Planner, nest: Nest, length: Poly) -> int:
    """Rows that several loops pass over get just enough threads for lowering to keep them in registers."""

    def is_within(most: int) -> bool:
        return not plan.at_least(length, most + 1, usually=most < _USUAL_ROW)

    found = bisect_left(_ROW_LENGTHS, True, key=is_within)
    if found in (0, len(_ROW_LENGTHS)):
        return MOST_THREADS if found else 1
    cells = min(_BYTES_IN_FLIGHT // min(nest.element_bytes, 4), MOST_CELLS)
    return min(max(_ROW_LENGTHS[found] // cells, WARP), _ROW_LENGTHS[-1] // MOST_CELLS)


def _are_few(plan: Planner, nest: Nest, rows: list[For], length: Poly) -> bool:
    """Whether a block for each row would leave most of the GPU idle for long."""
    return not nest.depth and plan.at_least(length - volume(rows) * THREADS, _ROW_LENGTHS[-1], usually=False)


def _parted(plan: Planner, nest: Nest, rows: list[For], length: Poly) -> bool:
    """Give each statement of a few long rows launches of its own."""
    if _are_few(plan, nest, rows, length):
        with plan.all_or_nothing():
            for site in nest.sites:
                plan.separate(site.block.name, 0)
            return True
    return False


def _with_columns(plan: Planner, nest: Nest, rows: list[For], is_one_reduction: bool) -> None:
    """Rows that lie side by side in memory."""
    shared = [loop for loop in _statements(plan, rows[-1].name) if not nest.is_ordered(loop)]
    is_worth_sharing = bool(shared) and plan.at_least(volume(plan.nest(shared[0].name).chain), _LONG_COLUMN)
    if not is_worth_sharing or plan.at_least(volume(rows), _ENOUGH_THREADS, False):
        thread_for_each(plan, nest, rows)
        return
    height = volume(nest.chain[len(rows) :])
    is_tall = is_one_reduction and not nest.depth and plan.at_least(height - volume(rows) // 2, _TALL)
    for name in (is_tall and columns_in_pieces(plan, nest, rows)) or [nest.loop.name]:
        part = plan.nest(name)
        _warps_share_columns(plan, part, list(takewhile(part.is_independent, part.chain)))
        plan.done.update(_blocks(part.loop))


def _warps_share_columns(plan: Planner, nest: Nest, rows: list[For]) -> None:
    """Adjacent threads take adjacent results, and the warps of a block share the loops inside."""
    order = coalescing_order(plan, nest, rows)
    warps = plan.knob(f"{nest.sites[0].block.name}.warps", _COLUMN_WARPS, (4, 8, 32))
    for loop in _statements(plan, order[-1].name):
        _in_one_block(plan, loop.name, warps, False, "threadIdx.y")
    plan.sch.bind(across_threads(plan, fused(plan, names(order)), WARP), "blockIdx.x")


def _block_for_each(plan: Planner, nest: Nest, rows: list[For], along: For, threads: int) -> None:
    sch, order = plan.sch, coalescing_order(plan, nest, rows)
    threads = plan.knob(f"{nest.sites[0].block.name}.threads", threads, (32, 64, 128, 256, 512, 1024))
    lanes, arrays = lanes_for(nest, along), [access for access in nest.arrays if nest.under(access, along)]
    is_wide = lanes > 1 and rows_are_aligned(plan, [each for each in arrays if lane_cost(each, along.var) == 1], lanes)
    for loop in _statements(plan, rows[-1].name if len(order) < len(rows) else order[-1].name):
        _in_one_block(plan, loop.name, threads, is_wide)
    blocks = fused(plan, names(order))
    if threads == WARP:
        blocks, warp = sch.split(blocks, _WARPS)
        sch.bind(warp, "threadIdx.y")
    sch.bind(blocks, "blockIdx.x")
