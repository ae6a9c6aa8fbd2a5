"""Nests in which every loop is independent: elementwise work, stencils and transposes."""

from collections.abc import Sequence

from kscript.analysis.rewrite import loops_in
from kscript.arith.convert import to_poly
from kscript.arith.poly import minimum
from kscript.auto.lanes import (
    best_lanes,
    by_stride,
    crossing_loop,
    flat_suffix,
    is_flat,
    is_worth_threads,
    run_across,
)
from kscript.auto.marking import mark_loops
from kscript.auto.nest import Nest, extent_of, names, volume
from kscript.auto.patterns import SCATTERED, is_contiguous
from kscript.auto.planner import Planner
from kscript.auto.reductions import sums_floats
from kscript.ir.nodes import For
from kscript.lower.transposes import LONGEST_SIDE

_TRANSPOSE_BLOCK = 64
_LONG_SPARSE_ROW = 12


def _run_ending_in(nest: Nest, last: For, others: Sequence[For]) -> list[For]:
    """The loops that walk every array as one, as the height and width of an image do."""
    outer = next((loop for loop in others if is_flat(nest, [loop, last])), None)
    return [*_run_ending_in(nest, outer, [loop for loop in others if loop is not outer]), last] if outer else [last]


def _transpose(plan: Planner, nest: Nest, loops: Sequence[For], vector: For, crossing: For, threads: bool) -> bool:
    """Square tiles that are turned in registers, inside blocks that use whole cache lines of both arrays.

    Returns whether both sides are long enough for that.
    """
    sch, side = plan.sch, min(plan.lanes(nest.element_bytes), LONGEST_SIDE)
    rest = [loop for loop in by_stride(nest, loops) if loop not in (vector, crossing)]
    down = _run_ending_in(nest, crossing, rest)
    along = _run_ending_in(nest, vector, [loop for loop in rest if loop not in down])
    if any(volume(run).constant in range(1, SCATTERED) for run in (down, along)):
        return False
    if not plan.at_least(minimum(volume(along), volume(down)), side):
        side //= 2
    size = plan.knob(f"{nest.sites[0].block.name}.block", _TRANSPOSE_BLOCK, (16, 32, 128, 256))
    others = names(loop for loop in rest if loop not in down + along)
    if down[1:] or along[1:]:
        sch.reorder(*others, *names(down), *names(along))
    whole = (sch.fuse(*names(run)) if run[1:] else run[0].name for run in (down, along))
    rows, columns = (sch.split(loop, [None, max(size // side, 1), side]) for loop in whole)
    sch.reorder(*others, rows[0], columns[0], rows[1], columns[1], rows[2], columns[2])
    sch.unroll(rows[2])
    sch.vectorize(columns[2])
    if threads and is_worth_threads(nest):
        plan.spread([*others, rows[0], columns[0]])
    return True


def _vectorize_sparse_sums(plan: Planner, nest: Nest, rows: Sequence[For]) -> None:
    """A float sum over a sparse row waits for each addition, unless rows are so short that the next ones overlap."""
    for loop in loops_in(stmt for site in nest.sites for stmt in site.block.body):
        walked = [use.touch.buffer for use in nest.arrays if nest.under(use, loop) and is_contiguous(use, loop.var)]
        if walked and not loops_in(loop.body) and sums_floats(nest):
            if plan.at_least(to_poly(walked[0].shape[-1]) - volume(rows) * _LONG_SPARSE_ROW, 0):
                plan.attempt("vectorize", loop.name)


def schedule_map(plan: Planner, nest: Nest, loops: list[For], threads: bool) -> None:
    order = by_stride(nest, loops)
    if nest.loops_over_data:
        if threads:
            plan.spread(names(loops))
        _vectorize_sparse_sums(plan, nest, loops)
        mark_loops(plan, tuple(site.block for site in nest.sites), False)
        return
    vector = order[-1] if len(flat_suffix(nest, order)) > 1 else best_lanes(nest, loops)
    crossing = crossing_loop(nest, loops, vector)
    if crossing and _transpose(plan, nest, loops, vector, crossing, threads):
        return
    short = [loop for loop in order[order.index(vector) + 1 :] if extent_of(loop).constant in range(SCATTERED)]
    if short:
        depth = nest.outer_loops
        plan.sch.reorder(*names(loop for loop in loops if loop not in short), *names(short))
        nest = plan.nest(plan.loops_of(nest.sites[0].block.name)[depth])
        loops, vector = nest.chain[: -len(short)], nest.loops[vector.var]
    run_across(plan, nest, loops, vector, threads)
