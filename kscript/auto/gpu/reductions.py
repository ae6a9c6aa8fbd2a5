"""Reductions that have too few results to give each thread one."""

from collections.abc import Sequence
from itertools import takewhile

from kscript.analysis.inits import reduction_loops
from kscript.arith.convert import to_poly
from kscript.arith.poly import Poly, product
from kscript.auto.gpu.binding import THREADS, across_threads, fused, lanes_for, rows_are_aligned
from kscript.auto.gpu.maps import coalescing_order, thread_for_each
from kscript.auto.lanes import flat_suffix
from kscript.auto.nest import Nest, is_box, names, volume
from kscript.auto.patterns import mentions
from kscript.auto.planner import Planner
from kscript.ir.nodes import For

_STEPS = 16  # of each thread, in a block that reduces one piece of a long range
_PIECE_ROWS = 256
_LONG = 1 << 15
_MANY_UPDATES = 1 << 18
_PIECE_UPDATES = 8192


def is_scatter(nest: Nest) -> bool:
    """Whether the cells that are updated depend on the loops that reduce, as in a histogram."""
    updates = [access for access in nest.arrays if access.touch.update]
    reducing = [loop for loop in nest.chain if nest.reduces(loop)]
    by_data = any(index.has_data for update in updates for index in update.indices)
    return any(by_data or mentions(update, loop.var) for update in updates for loop in reducing)


def scatter(plan: Planner, nest: Nest) -> None:
    for site in nest.sites:
        if any(access.site is site and access.touch.update for access in nest.arrays):
            plan.sch.atomic(site.block.name)
    thread_for_each(
        plan,
        plan.nest(nest.loop.name),
        list(takewhile(lambda loop: not nest.is_ordered(loop), plan.nest(nest.loop.name).chain)),
    )


def scatter_into_copies(plan: Planner, nest: Nest) -> bool:
    """Give each block its own copy of a small table, whose cells all blocks would otherwise queue for.

    The nests that clear and add up the copies are still to be seen.
    """
    tables = {access.touch.buffer for access in nest.arrays if access.touch.update}
    cells = sum((product(list(map(to_poly, table.shape))) for table in tables), Poly.of(0))
    loops = list(takewhile(nest.reduces, nest.chain))
    if nest.depth or nest.children or len(nest.sites) > 1 or loops != list(nest.chain) or not is_box(loops):
        return False
    if not plan.at_least(volume(loops), _MANY_UPDATES) or plan.at_least(cells, _PIECE_UPDATES // 4, usually=False):
        return False
    with plan.all_or_nothing():
        pieces, rest = plan.sch.split(fused(plan, names(loops)), _PIECE_UPDATES)
        working = plan.sch.rfactor(pieces, 0)
        plan.sch.atomic(working)
        plan.sch.bind(pieces, "blockIdx.x")
        across_threads(plan, rest, THREADS)
        plan.done.add(str(working))
        return True
    return False


def total_of_rows(plan: Planner, nest: Nest, rows: Sequence[For]) -> bool:
    """Part a reduction of what each row works out into a nest of independent rows, and one that adds them up."""
    finishing = [site.block.name for site in nest.sites if nest.loop.var in reduction_loops(site)]
    with plan.all_or_nothing():
        plan.sch.rfactor(fused(plan, names(rows)), 0)
        for name in finishing:
            plan.separate(name, 0)
        return True
    return False


def is_long(plan: Planner, nest: Nest, loops: Sequence[For]) -> bool:
    """Whether a reduction over these loops is worth more than one block."""
    is_innermost = not nest.children and loops[-1] is nest.chain[-1]
    return plan.at_least(volume(loops), _LONG if is_innermost else 4 * THREADS)


def reduce_in_pieces(plan: Planner, nest: Nest, rows: Sequence[For]) -> bool:
    """Blocks reduce pieces of a long range, and leave their results for a second launch. That keeps sums repeatable."""
    sch, loops = plan.sch, list(takewhile(nest.reduces, nest.chain[len(rows) :]))
    if not loops or not is_box([*rows, *loops]) or not is_long(plan, nest, loops):
        return False
    is_innermost = len(nest.loops) == len(rows) + len(loops)
    finishing = {site.block.name for site in nest.sites if loops[0].var in reduction_loops(site)}
    with plan.all_or_nothing():
        order = coalescing_order(plan, nest, loops)
        lanes = lanes_for(nest, order[-1]) if is_innermost and len(flat_suffix(nest, order)) == len(order) else 1
        if lanes > 1 and len(order) == 1:  # With no tail to test for, several loads can be in flight.
            rows_are_aligned(plan, (each for each in nest.arrays if mentions(each, order[0].var)), lanes)
        steps = plan.knob(f"{nest.sites[0].block.name}.steps", _STEPS if is_innermost else 1, (1, 4, 16, 64))
        pieces, rest = sch.split(fused(plan, names(order)), steps * THREADS * lanes)
        sch.rfactor(pieces, len(rows) and -1)
        for name in finishing:
            plan.separate(name, 0)
        working = [name for name in plan.blocks() if rest in sch.get_loops(name)]
        own = plan.nest(sch.get_loops(working[0])[0])
        sch.bind(fused(plan, names(own.chain[: len(rows) + 1])), "blockIdx.x")
        plan.unroll_if_short(across_threads(plan, rest, THREADS, lanes), _STEPS // 4)
        plan.done.update(working)
        for name in finishing:
            *outer, last = sch.get_loops(name)
            across_threads(plan, last, THREADS)
            if outer:
                sch.bind(fused(plan, outer), "blockIdx.x")
            plan.done.add(name)
        return True
    return False


def columns_in_pieces(plan: Planner, nest: Nest, columns: Sequence[For]) -> list[str]:
    """Reduce each piece of a tall array's rows apart. Gives the outermost loop of each nest that comes of it."""
    sch, blocks = plan.sch, [site.block.name for site in nest.sites]
    with plan.all_or_nothing():
        pieces, _ = sch.split(fused(plan, names(nest.chain[len(columns) :])), _PIECE_ROWS)
        sch.rfactor(pieces, 0)
        for name in blocks:
            plan.separate(name, 0)
        return [nest.loop.name, *(plan.loops_of(name)[0] for name in blocks)]
    return []
