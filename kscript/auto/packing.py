"""Copies an operand of a contraction into panels that its tiles walk straight through."""

from kscript.analysis.accesses import Access
from kscript.arith.convert import to_poly
from kscript.auto.contractions import Contraction
from kscript.auto.nest import extent_of, names
from kscript.auto.patterns import is_contiguous
from kscript.auto.planner import Planner
from kscript.schedule.caches import distinct_reads


def pack(
    plan: Planner, way: Contraction, block: str, read: Access, width: int, loop: str | None, threads: bool
) -> None:
    """Copy what the tiles read into panels that they walk straight through, inside `loop` or else up front."""
    sch, buffer = plan.sch, read.touch.buffer
    which = distinct_reads(way.site.block, buffer).index(tuple(map(to_poly, read.touch.indices)))
    copy = sch.cache_read(block, buffer.name, "local" if loop else "global", which)
    column = next(n for n, index in enumerate(read.indices) if index.factor is way.columns.var)
    depths = [n for lp in way.reducing for n, index in enumerate(read.indices) if index.factor is lp.var]
    rest = [n for n in range(len(read.indices)) if n != column and n not in depths]
    cell = [f"i{n}" for n in range(len(read.indices))]
    layout = [*(cell[n] for n in rest), f"i{column} // {width}", *(cell[n] for n in depths), f"i{column} % {width}"]
    sch.transform_layout(copy, copy, f"lambda {', '.join(cell)}: [{', '.join(layout)}]")
    if loop:
        sch.compute_at(copy, loop, True)
    nest = plan.nest(next(name for name in plan.loops_of(copy) if name not in plan.loops_of(block)))
    source = next(access for access in nest.accesses if access.touch.reads)
    across = next(lp for lp in nest.chain if lp.var in source.indices[column].variables)
    others = [lp for lp in nest.chain if lp is not across]
    panel, lanes = sch.split(across.name, width)
    along = next((lp for lp in others if is_contiguous(source, lp.var) and extent_of(lp).constant is None), None)
    along = along or next(
        (lp for lp in others if is_contiguous(source, lp.var) and (extent_of(lp).constant or 0) >= 8), None
    )
    if is_contiguous(source, across.var):
        order = [*names(others), panel, lanes]
    elif along:
        side = min(plan.lanes(buffer.dtype.bytes), width)
        (groups, line), (pieces, lanes) = sch.split(along.name, side), sch.split(lanes, side)
        order = [*names(lp for lp in others if lp is not along), panel, groups, pieces, line, lanes]
        sch.unroll(line)
    else:
        order = [panel, *names(others), lanes]
    sch.reorder(*order)
    sch.vectorize(lanes)
    if threads and not loop:
        plan.spread(order[: order.index(panel) + 1])
