"""Contractions of constant sizes with an operand that lies in panels already, as a model's weights do."""

from math import prod

from kscript.arith.convert import to_poly
from kscript.auto.blocking import register_tile
from kscript.auto.contractions import Contraction
from kscript.auto.lanes import is_worth_threads
from kscript.auto.nest import Nest, extent_of, names
from kscript.auto.patterns import mentions
from kscript.auto.planner import Planner
from kscript.auto.tiles import finish_results
from kscript.ir.nodes import For

_MOST_VECTORS = 4
_MOST_TERMS = 8192  # a longer sum needs slabs to stay accurate
_MOST_TASK_ROWS = 18
_ROWS_PER_SWEEP = 48  # that pass all the panels together


def _count(*loops: For) -> int:
    """The iterations of nested loops, or 0 if that is not a constant."""
    return prod(extent_of(loop).constant or 0 for loop in loops)


def is_prepacked(plan: Planner, way: Contraction) -> bool:
    """Whether one sum reads a whole panel from front to back, and a tile of results can be as wide as that."""
    (panel, *more), inner = way.panels, [*way.reducing, way.columns]
    buffer, loops = panel.touch.buffer, {loop.var: loop for loop in inner}
    axes = [(index, size) for index, size in zip(panel.indices, map(to_poly, buffer.shape), strict=True) if size != 1]
    return (
        not more
        and buffer.strides is None
        and len(panel.indices) > len(inner)
        and [index.factor for index, _ in axes[-len(inner) :]] == list(loops)
        and [size for _, size in axes[-len(inner) :]] == list(map(extent_of, inner))
        and 0 < _count(way.columns) <= _MOST_VECTORS * plan.lanes(way.result.touch.buffer.dtype.bytes)
        and 0 < _count(*way.reducing) <= _MOST_TERMS
        and _count(*way.spatial) > 0
    )


def prepacked_task_rows(way: Contraction) -> int:
    """With nothing to pack, a task needs few rows, which then stay in cache from stage to stage."""
    rows = _count(way.rows)
    return -(-rows // -(-rows // _MOST_TASK_ROWS))


def _fetch_next_panel(plan: Planner, way: Contraction, loop: For) -> None:
    """Weights come from memory, and only the first tile of a panel would ask for them, all at once."""
    sch, innermost = plan.sch, way.reducing[-1].name
    with plan.all_or_nothing():
        fetch = sch.prefetch(way.site.block.name, way.panels[0].touch.buffer.name, loop.name, 1, innermost)
        if (lines := plan.loops_of(fetch)[-1]) != innermost:
            sch.unroll(lines)


def schedule_prepacked(plan: Planner, nest: Nest, way: Contraction, threads: bool) -> None:
    """Threads share the rows if all the panels stay in cache beside them, and otherwise the panels."""
    sch, block, weights = plan.sch, way.site.block.name, way.panels[0]
    rest = [loop for loop in way.spatial if loop not in (way.rows, way.columns)]
    panels = [loop for loop in rest if mentions(weights, loop.var)]
    more_rows = [loop for loop in rest if loop not in panels]
    across = [loop for loop in panels if not any(mentions(other, loop.var) for other in way.others)]
    weight_bytes = _count(*panels, *way.reducing, way.columns) * weights.touch.buffer.dtype.bytes
    stay = weight_bytes <= plan.target.cache_bytes[1] * 0.6 and _count(*more_rows, way.rows) > _count(
        *across, way.columns
    )

    lanes = plan.lanes(way.result.touch.buffer.dtype.bytes)
    rows, vectors = register_tile(plan, way, lanes, is_wide=True, may_ask=False)
    rows = plan.knob(f"{block}.rows", rows, (4, 5, 6, 7, 8, 12, 14))
    if stay := bool(plan.knob(f"{block}.stay", stay, (0, 1))):
        tiles = -(-_count(way.rows) // rows)
        sweeps = -(-tiles // plan.knob(f"{block}.tiles", max(_ROWS_PER_SWEEP // rows, 1), (1, 2, 4, 8, 16)))
        sweep, tile, row = sch.split(way.rows.name, [None, -(-tiles // sweeps), rows])
        tasks = [*names(more_rows), sweep, *names(panels), tile]
    else:
        tile, row = sch.split(way.rows.name, rows)
        tasks = [*names(panels), *names(more_rows), tile]
    part, column = sch.split(way.columns.name, min(vectors * lanes, 1 << (_count(way.columns) - 1).bit_length()))
    sch.reorder(*tasks, part, *names(way.reducing), row, column)
    finish_results(plan, way, part, plan.loop(part).var)
    if panels and not stay:
        _fetch_next_panel(plan, way, panels[-1])
    if len(way.reducing) > 1:
        plan.unroll_if_short(way.reducing[-1].name, 3)
    sch.unroll(row)
    sch.vectorize(column)
    if threads and is_worth_threads(nest):
        plan.spread(tasks)
