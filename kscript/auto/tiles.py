"""Schedules a contraction as tiles of results that stay in registers, grouped into tasks that fit the cache."""

from kscript.analysis.sites import feeding
from kscript.auto.contractions import Contraction, epilogues_of, is_packable
from kscript.auto.lanes import is_worth_threads
from kscript.auto.nest import Nest, extent_of, names, volume
from kscript.auto.packing import pack
from kscript.auto.patterns import is_contiguous, mentions, operations
from kscript.auto.planner import Planner
from kscript.ir.nodes import Allocate, Binary, Cast, Expr, Load, Reduce, Var
from kscript.ir.traverse import find
from kscript.schedule.edit import site_for

_MOST_ROWS = 14
_LIGHT_EPILOGUE = 10
_FMA_CHAINS = 8  # independent sums that keep the multipliers busy
_WIDE = 256
_SHALLOW, _DEEP = 128, 1536


def _is_operand(value: Expr) -> bool:
    return isinstance(value.value if isinstance(value, Cast) else value, Load)


def _spare_registers(way: Contraction) -> int:
    """For the value that is broadcast, and for what is worked out from it unless that is one multiply-add."""
    (update,) = find(Reduce, way.site.block.body)
    match update.values:
        case (Binary("mul", left, right),) if update.reducer == "add" and _is_operand(left) and _is_operand(right):
            return 1 if not find(Allocate, way.site.block.body) and right.dtype.is_float else 3
    return 3


def _register_tile(plan: Planner, way: Contraction, lanes: int, is_wide: bool, may_ask: bool) -> tuple[int, int]:
    """Rows and vectors of results that fit in the registers beside their operands, with the least waste."""
    registers = plan.target.vector_registers - _spare_registers(way)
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
    packable = [panel for panel in way.panels if is_packable(panel, way.columns)]

    # Inside another stage's task the sizes matter less, and are not worth variants of their own.
    is_whole = threads and not more_rows
    is_wide = is_whole and plan.at_least(extent_of(way.columns), _WIDE)
    is_deep = is_whole and len(way.reducing) == 1 and plan.at_least(volume(way.reducing), _DEEP, False)
    is_shallow = is_wide and not is_deep and not plan.at_least(volume(way.reducing), _SHALLOW)
    rows, vectors = _register_tile(plan, way, lanes, is_wide, threads)
    rows = plan.knob(f"{block}.rows", rows, (2, 3, 4, 5, 6, 8, 12))
    width = lanes * plan.knob(f"{block}.vectors", vectors, (1, 2, 3, 4))
    depth = plan.knob(f"{block}.depth", 512, (128, 256, 1024)) if is_deep else 1024
    fitting = plan.target.cache_bytes[1] // 2 // (depth * width * result.dtype.bytes)
    # With little to sum, the time goes in writing the results, which is fastest along whole rows.
    panels = 1024 // width if is_shallow else max(min(fitting, 64 // width), 1) if is_wide else 1
    panels = plan.knob(f"{block}.panels", panels, (1, 2, 4, 8, 16, 64))
    packs = [panel for panel in packable if not is_contiguous(panel, way.columns.var)]
    if extent_of(way.columns).constant not in range(width + 1) and plan.knob(
        f"{block}.pack", is_wide or is_deep or not threads, (0, 1)
    ):
        packs = packable
    tiles = plan.knob(
        f"{block}.tiles", (512 if packs and not (more_rows or is_shallow) else 96) // rows, (4, 16, 32, 64, 256)
    )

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
            pack(plan, way, update, panel, width, None if more_rows else [*tasks, *slabs][-1], threads)
    if len(reducing) > 1:
        plan.unroll_if_short(reducing[-1], 3)
    sch.unroll(row)
    sch.vectorize(column)
    if threads and is_worth_threads(nest):
        plan.spread(tasks)
