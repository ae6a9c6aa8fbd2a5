"""Matrix products, convolutions and their relatives: a tile of results in registers, fed by a packed panel."""

from dataclasses import dataclass
from itertools import permutations

from kscript.analysis.accesses import Access, accesses
from kscript.analysis.sites import Site, feeding
from kscript.arith.convert import to_poly
from kscript.auto.lanes import is_worth_threads
from kscript.auto.nest import Nest, extent_of, is_box, names, volume
from kscript.auto.patterns import distance, is_contiguous, mentions, operations
from kscript.auto.planner import Planner
from kscript.ir.nodes import For, Reduce, Var
from kscript.ir.traverse import find
from kscript.schedule.caches import distinct_reads
from kscript.schedule.edit import site_for
from kscript.schedule.handles import outputs
from kscript.schedule.placement import producers

_FEWEST_ROWS = 4
_MOST_ROWS = 14
_LIGHT_EPILOGUE = 10
_FMA_CHAINS = 8  # independent sums that keep the multipliers busy
_WIDE = 256
_DEEP = 1536


@dataclass(frozen=True, slots=True)
class Contraction:
    """A reduction in which `panels` are reused along `rows`, and the other operands along `columns`."""

    site: Site
    result: Access
    spatial: list[For]
    reducing: list[For]
    rows: For
    columns: For
    panels: list[Access]
    others: list[Access]


def _is_packable(read: Access, columns: For) -> bool:
    """Whether a copy of what one panel reads is no larger than what it reads."""
    plain = all(isinstance(index.factor, Var) or index.is_fixed for index in read.over_axes.indices)
    plain &= any(index.factor is columns.var for index in read.indices)
    once = sum(columns.var in index.variables for index in read.indices) == 1
    return plain and once and not to_poly(columns.start).terms


def pairings(nest: Nest, site: Site) -> list[Contraction]:
    loops, own = nest.loops_of(site), [access for access in accesses(site) if access.touch.private_depth is None]
    results = [access for access in own if access.touch.writes]
    kinds = {var: axis.kind for axis in site.block.axes for var in site.bindings[axis.var].variables}
    if len(results) != 1 or not results[0].touch.update or find(For, site.block.body) or not is_box(loops):
        return []
    spatial, reducing = ([loop for loop in loops if kinds.get(loop.var) == kind] for kind in "SR")
    if len(spatial) + len(reducing) < len(loops) or any(mentions(results[0], loop.var) for loop in reducing):
        return []
    operands = [access for access in own if any(mentions(access, loop.var) for loop in reducing)]
    found = []
    for rows, columns in permutations([loop for loop in spatial if extent_of(loop) != 1], 2):
        panels = [access for access in operands if mentions(access, columns.var)]
        others = [access for access in operands if mentions(access, rows.var)]
        if (
            panels
            and others
            and not set(panels) & set(others)
            and not any(i.has_data for p in panels for i in p.indices)
        ):
            found.append(Contraction(site, results[0], spatial, reducing, rows, columns, panels, others))
    return found


def find_contraction(plan: Planner, nest: Nest, site: Site) -> Contraction | None:
    """The best way to see the block as a contraction, if it has enough rows to be worth a tile."""

    def nearness(way: Contraction) -> tuple[float, float]:
        return distance(way.result, way.columns.var), distance(way.result, way.rows.var)

    ways = sorted(pairings(nest, site), key=nearness)
    if not ways:
        return None
    best = ways[0]
    # A window, such as a convolution's input, is better broadcast than loaded in vectors, if the weights can fill them.
    if not all(_is_packable(panel, best.columns) for panel in best.panels):
        turned = [w for w in ways if w.rows is best.columns and all(_is_packable(p, w.columns) for p in w.panels)]
        lanes = plan.lanes(best.result.touch.buffer.dtype.bytes)
        if turned and plan.at_least(extent_of(turned[0].columns), lanes + lanes // 2):
            return turned[0]
    return best if plan.at_least(extent_of(best.rows), _FEWEST_ROWS) else None


def _register_tile(plan: Planner, way: Contraction, lanes: int, is_wide: bool, may_ask: bool) -> tuple[int, int]:
    """Rows and vectors of results that fit in the registers beside their operands, with the least waste."""
    spare = 2 if operations(way.site.block.body) > 6 or find(Reduce, way.site.block.body)[0].reducer != "add" else 1
    registers = plan.target.vector_registers - spare
    width, height = extent_of(way.columns), extent_of(way.rows).constant
    vectors = 4 if registers > 16 and (is_wide or lanes <= 4) else 2
    if width.constant is not None:
        counts = range(1, vectors + 1 + (width.constant <= 3 * lanes))
        vectors = min(counts, key=lambda n: (-(-(width.constant or 1) // (n * lanes)) * (n + 0.4), -n))
    elif may_ask and not is_wide and not plan.at_least(width, lanes + 1):
        vectors = 1
    most = min((registers - vectors * len(way.panels)) // vectors, _MOST_ROWS if height else 8)

    def cycles(rows: int) -> float:
        return -(-(height or 1) // rows) * (max(rows * vectors, _FMA_CHAINS) + 0.5)

    return min(range(max(most, 1), 0, -1), key=cycles) if height else max(most, 1), vectors


def _pack(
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


def epilogues_of(plan: Planner, block: str) -> list[str]:
    """The elementwise blocks that take over the results cell for cell, in order."""
    function, chain = plan.sch.function, [block]
    shape = [axis for axis in site_for(function, block).block.axes if axis.kind != "R"]
    for name in plan.blocks()[plan.blocks().index(block) + 1 :]:
        site = site_for(function, name)
        made = {buffer for each in chain for buffer in outputs(function, site_for(function, each).block)}
        taken = [access.over_axes for access in accesses(site) if access.touch.buffer in made and access.touch.reads]
        is_map = len(site.block.axes) == len(shape) and all(axis.kind != "R" for axis in site.block.axes)
        later = plan.blocks()[plan.blocks().index(block) :]
        waits = any(other.name in later and other.name not in chain for other in producers(function, site.block))
        if taken and is_map and not waits and name not in plan.done and len({read.indices for read in taken}) == 1:
            picked = {index.factor for index in taken[0].indices}
            if all(axis.var in picked or axis.kind == "O" or to_poly(axis.stop) == 1 for axis in site.block.axes):
                chain.append(name)
    return chain[1:]


def _finish_tile(plan: Planner, block: str, home: str, columns: Var, unroll: bool) -> None:
    """Vectorize a block that has just been moved under `home` to follow the tiles."""
    sch = plan.sch
    loops = plan.loops_of(block)
    own = loops[loops.index(home) + 1 :]
    if not own:
        return
    site = site_for(sch.function, block)
    fed = [binding for binding in site.bindings.values() if columns in feeding(site.path, [binding])]
    lanes = next((name for name in own if any(plan.loop(name).var in b.variables for b in fed)), own[-1])
    if lanes != own[-1]:
        sch.reorder(*(name for name in own if name != lanes), lanes)
    for name in own if unroll else ():
        if name != lanes:
            plan.unroll_if_short(name, _MOST_ROWS)
    plan.attempt("vectorize", lanes)


def _follow(plan: Planner, blocks: list[str], home: str, columns: Var, unroll: bool) -> None:
    for block in blocks:
        if not plan.attempt("reverse_compute_at", block, home):
            return
        _finish_tile(plan, block, home, columns, unroll)
        plan.done.add(block)


def schedule_contraction(plan: Planner, nest: Nest, way: Contraction, threads: bool) -> None:
    """The nest must hold this block alone."""
    sch, block, result = plan.sch, way.site.block.name, way.result.touch.buffer
    lanes = plan.lanes(result.dtype.bytes)
    rest = [loop for loop in way.spatial if loop not in (way.rows, way.columns)]
    more_rows = [lp for lp in rest if extent_of(lp) != 1 and not any(mentions(panel, lp.var) for panel in way.panels)]
    more_columns = [lp for lp in rest if lp not in more_rows and not any(mentions(o, lp.var) for o in way.others)]
    batch = [loop for loop in rest if loop not in more_rows + more_columns]
    packable = [panel for panel in way.panels if _is_packable(panel, way.columns)]

    # Inside another stage's task the sizes matter less, and are not worth variants of their own.
    is_whole = threads and not more_rows
    is_wide = is_whole and plan.at_least(extent_of(way.columns), _WIDE)
    is_deep = is_whole and len(way.reducing) == 1 and plan.at_least(volume(way.reducing), _DEEP, False)
    rows, vectors = _register_tile(plan, way, lanes, is_wide, threads)
    rows = plan.knob(f"{block}.rows", rows, (2, 3, 4, 5, 6, 8, 12))
    width = lanes * plan.knob(f"{block}.vectors", vectors, (1, 2, 3, 4))
    depth = plan.knob(f"{block}.depth", 512, (128, 256, 1024)) if is_deep else 1024
    fitting = plan.target.cache_bytes[1] // 2 // (depth * width * result.dtype.bytes)
    panels = plan.knob(f"{block}.panels", max(min(fitting, 64 // width), 1) if is_wide else 1, (1, 2, 4, 8, 16))
    packs = [panel for panel in packable if not is_contiguous(panel, way.columns.var)]
    if extent_of(way.columns).constant not in range(width + 1) and plan.knob(
        f"{block}.pack", is_wide or is_deep or not threads, (0, 1)
    ):
        packs = packable
    tiles = plan.knob(f"{block}.tiles", (512 if packs and not more_rows else 96) // rows, (4, 16, 32, 64, 256))

    row_task, row_tile, row = sch.split(way.rows.name, [None, tiles, rows])
    column_task, column_tile, column = sch.split(way.columns.name, [None, panels, width])
    reducing = names(way.reducing)
    slabs = []
    if is_deep:
        slab, reducing[0] = sch.split(reducing[0], depth)
        slabs = [slab]
    if more_rows:
        tasks = [*names(batch + more_rows[:-1] + more_columns), column_task, more_rows[-1].name, row_task]
    else:
        tasks = [*names(batch), row_task, *names(more_columns), column_task]
    sch.reorder(*tasks, *slabs, row_tile, column_tile, *reducing, row, column)
    marker = plan.loop(column_task).var

    epilogues = epilogues_of(plan, block)
    is_light = sum(operations(site_for(sch.function, name).block.body) for name in epilogues) <= _LIGHT_EPILOGUE
    update = block
    if is_deep:
        update = sch.rfactor(slabs[0], 0)
        _follow(plan, [block], column_tile, marker, unroll=True)
        _follow(plan, epilogues, tasks[-1], marker, unroll=False)
    else:
        if not (epilogues and is_light and result in sch.function.temporaries and way.site.block.init):
            _follow(plan, [sch.cache_write(block, result.name, "local")], column_tile, marker, unroll=True)
        _follow(plan, epilogues, column_tile, marker, unroll=is_light)
    for panel in packs:
        with plan.all_or_nothing():
            _pack(plan, way, update, panel, width, None if more_rows else [*tasks, *slabs][-1], threads)
    if len(reducing) > 1:
        plan.unroll_if_short(reducing[-1], 3)
    sch.unroll(row)
    sch.vectorize(column)
    if threads and is_worth_threads(nest):
        plan.spread(tasks)
