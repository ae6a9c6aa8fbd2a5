"""Nests in which every loop is independent: elementwise work, stencils and transposes."""

from collections.abc import Sequence

from kscript.arith.poly import minimum
from kscript.auto.lanes import (
    best_lanes,
    by_stride,
    crossing_loop,
    flat_suffix,
    is_worth_threads,
    run_across,
)
from kscript.auto.marking import mark_loops
from kscript.auto.nest import Nest, extent_of, names
from kscript.auto.patterns import (
    SCATTERED,
)
from kscript.auto.planner import Planner
from kscript.ir.nodes import For

_TRANSPOSE_BLOCK = 64


def _transpose(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, crossing: For, threads: bool) -> None:
    """Square tiles that are turned in registers, inside blocks that use whole cache lines of both arrays."""
    sch, side = plan.sch, min(plan.lanes(nest.element_bytes), 16)
    if not plan.at_least(minimum(extent_of(vector), extent_of(crossing)), side):
        side //= 2
    size = plan.knob(f"{nest.sites[0].block.name}.block", _TRANSPOSE_BLOCK, (16, 32, 128, 256))
    others = names(loop for loop in by_stride(nest, loops) if loop not in (vector, crossing))
    rows, columns = (sch.split(loop.name, [None, max(size // side, 1), side]) for loop in (crossing, vector))
    sch.reorder(*others, rows[0], columns[0], rows[1], columns[1], rows[2], columns[2])
    sch.unroll(rows[2])
    sch.vectorize(columns[2])
    if threads and is_worth_threads(nest):
        plan.spread([*others, rows[0], columns[0]])


def schedule_map(plan: Planner, nest: Nest, loops: list[For], threads: bool) -> None:
    order = by_stride(nest, loops)
    if nest.loops_over_data:
        if threads:
            plan.spread(names(loops))
        mark_loops(plan, tuple(site.block for site in nest.sites), False)
        return
    vector = order[-1] if len(flat_suffix(nest, order)) > 1 else best_lanes(nest, loops)
    crossing = crossing_loop(nest, loops, vector)
    if crossing and all((extent_of(loop).constant or SCATTERED) >= SCATTERED for loop in (vector, crossing)):
        _transpose(plan, nest, loops, vector, crossing, threads)
        return
    short = [loop for loop in order[order.index(vector) + 1 :] if extent_of(loop).constant in range(SCATTERED)]
    if short:
        depth = nest.outer_loops
        plan.sch.reorder(*names(loop for loop in loops if loop not in short), *names(short))
        nest = plan.nest(plan.loops_of(nest.sites[0].block.name)[depth])
        loops, vector = nest.chain[: -len(short)], nest.loops[vector.var]
    run_across(plan, nest, loops, vector, threads)
