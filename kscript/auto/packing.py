"""Copies an operand of a contraction into panels that its tiles walk straight through."""

from kscript.analysis.accesses import Access
from kscript.auto.contractions import Contraction
from kscript.auto.lanes import by_stride
from kscript.auto.nest import Nest, extent_of, names
from kscript.auto.patterns import is_contiguous
from kscript.auto.planner import Planner
from kscript.ir.nodes import For
from kscript.schedule.caches import distinct_reads
from kscript.schedule.edit import site_for

_SHORTEST_TURNED = 8


def _copy_of(plan: Planner, way: Contraction, block: str, read: Access, along: For, scope: str) -> str:
    """Cache the operand that moves `along`, even if another operand is the same buffer."""
    axes = {axis for axis, value in way.site.bindings.items() if along.var in value.variables}
    cells = distinct_reads(site_for(plan.sch.function, block).block, read.touch.buffer)
    which = next(n for n, cell in enumerate(cells) if any(index.variables & axes for index in cell))
    return str(plan.sch.cache_read(block, read.touch.buffer.name, scope, which))


def _own_nest(plan: Planner, copy: str, block: str) -> Nest:
    return plan.nest(next(name for name in plan.loops_of(copy) if name not in plan.loops_of(block)))


def stage(plan: Planner, way: Contraction, block: str, read: Access, loop: str) -> None:
    """Bring the rows of one task close together."""
    copy = _copy_of(plan, way, block, read, way.rows, "local")
    plan.sch.compute_at(copy, loop)
    nest = _own_nest(plan, copy, block)
    order = names(by_stride(nest, nest.chain))
    plan.sch.reorder(*order)
    plan.sch.vectorize(order[-1])


def _panel_layout(read: Access, column: int, reducing: list[For], width: int | None) -> str:
    depths = [n for loop in reducing for n, index in enumerate(read.indices) if loop.var in index.variables]
    rest = [n for n in range(len(read.indices)) if n != column and n not in depths]
    panel, lane = ([f"i{column} // {width}"], f"i{column} % {width}") if width else ([], f"i{column}")
    places = [*(f"i{n}" for n in rest), *panel, *(f"i{n}" for n in depths), lane]
    return f"lambda {', '.join(f'i{n}' for n in range(len(read.indices)))}: [{', '.join(places)}]"


def pack(
    plan: Planner, way: Contraction, block: str, read: Access, width: int, loop: str | None, threads: bool
) -> None:
    """Make the panels inside `loop`, or else up front."""
    sch = plan.sch
    copy = _copy_of(plan, way, block, read, way.columns, "local" if loop else "global")
    column = next(n for n, index in enumerate(read.indices) if way.columns.var in index.variables)
    is_aligned, panels = (
        read.indices[column].factor is way.columns.var,
        _panel_layout(read, column, way.reducing, width),
    )
    # Padding is refused if it would hide that an operand is too narrow, where only the call knows its size.
    if not (is_aligned and plan.attempt("transform_layout", copy, copy, panels)):
        sch.transform_layout(copy, copy, _panel_layout(read, column, way.reducing, None))
    if loop:
        sch.compute_at(copy, loop, True)
    nest = _own_nest(plan, copy, block)
    source = next(access for access in nest.accesses if access.touch.reads)
    across = next(each for each in nest.chain if each.var in source.indices[column].variables)
    others = [each for each in nest.chain if each is not across]
    long_enough = (each for each in others if extent_of(each).constant not in range(_SHORTEST_TURNED))
    along = next((each for each in long_enough if is_contiguous(source, each.var)), None)
    panel, lanes = sch.split(across.name, width)
    if is_contiguous(source, across.var):
        order = [*names(others), panel, lanes]
    elif along:  # Turn squares of it in registers.
        side = min(plan.lanes(read.touch.buffer.dtype.bytes), width)
        (groups, line), (pieces, lanes) = sch.split(along.name, side), sch.split(lanes, side)
        order = [*names(each for each in others if each is not along), panel, groups, pieces, line, lanes]
        sch.unroll(line)
    else:
        order = [panel, *names(others), lanes]
    sch.reorder(*order)
    sch.vectorize(lanes)
    if threads and not loop:
        plan.spread(order[: order.index(panel) + 1])
