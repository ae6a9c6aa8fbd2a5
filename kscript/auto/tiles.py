"""Schedules a contraction as tiles of results that stay in registers, grouped into tasks that fit the cache."""

from dataclasses import replace

from kscript.analysis.sites import feeding
from kscript.auto.blocking import MOST_ROWS, choose_blocking
from kscript.auto.contractions import Contraction, epilogues_of
from kscript.auto.lanes import is_worth_threads
from kscript.auto.nest import Nest, extent_of, names
from kscript.auto.packing import pack, stage
from kscript.auto.patterns import mentions, operations
from kscript.auto.planner import Planner
from kscript.ir.nodes import For, Var
from kscript.ir.traverse import variables
from kscript.schedule.edit import site_for

_LIGHT_EPILOGUE = 10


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
            plan.unroll_if_short(name, MOST_ROWS)
    plan.attempt("vectorize", lanes)


def _follow(plan: Planner, blocks: list[str], home: str, columns: Var, unroll: bool) -> None:
    for block in blocks:
        if not plan.attempt("reverse_compute_at", block, home):
            return
        _finish_tile(plan, block, home, columns, unroll)
        plan.done.add(block)


def _reducing_order(way: Contraction) -> list[For]:
    """The loops that conditions depend on go outside, so that the innermost one runs without tests."""
    tested = variables(*(term for read in way.panels + way.others for term in read.touch.place.conditions))
    tested = {var for axis in tested & way.site.bindings.keys() for var in way.site.bindings[axis].variables}
    return sorted(way.reducing, key=lambda loop: loop.var not in tested)


def finish_results(plan: Planner, way: Contraction, tile: str, columns: Var) -> None:
    """Bring what follows the sums into their tile. Heavy work runs a row at a time, on a copy of the registers."""
    sch, block, result = plan.sch, way.site.block, way.result.touch.buffer
    epilogues = epilogues_of(plan, block.name)
    is_light = sum(operations(site_for(sch.function, name).block.body) for name in epilogues) <= _LIGHT_EPILOGUE
    if not (epilogues and is_light and result in sch.function.temporaries and block.init):
        _follow(plan, [sch.cache_write(block.name, result.name, "local")], tile, columns, unroll=True)
    _follow(plan, epilogues, tile, columns, unroll=is_light)


def schedule_contraction(plan: Planner, nest: Nest, way: Contraction, threads: bool) -> None:
    """The nest must hold this block alone."""
    sch, block = plan.sch, way.site.block.name
    rest = [loop for loop in way.spatial if loop not in (way.rows, way.columns)]
    more_rows = [lp for lp in rest if extent_of(lp) != 1 and not any(mentions(panel, lp.var) for panel in way.panels)]
    more_columns = [lp for lp in rest if lp not in more_rows and not any(mentions(o, lp.var) for o in way.others)]
    batch = [loop for loop in rest if loop not in more_rows + more_columns]
    ragged = [loop for loop in nest.chain if way.rows.var in variables(loop.start, loop.stop)]
    if ragged:  # Outside the rows, a triangle's loops get their whole range and a guard.
        sch.reorder(*names(ragged), way.rows.name)
        whole = {loop: plan.loop(loop.name) for loop in ragged}
        columns, *terms = (whole.get(loop, loop) for loop in (way.columns, *way.reducing))
        way = replace(way, columns=columns, reducing=terms)
    sizes = choose_blocking(plan, way, not more_rows, threads)

    row_task, row_tile, row = sch.split(way.rows.name, [None, sizes.tiles, sizes.rows])
    column_task, column_tile, column = sch.split(way.columns.name, [None, sizes.panels, sizes.width])
    if more_rows:
        tasks = [*names(batch + more_rows[:-1] + more_columns), column_task, more_rows[-1].name, row_task]
    else:
        tasks = [*names(batch), row_task, *names(more_columns), column_task]
    way = replace(way, reducing=_reducing_order(way))
    reducing, slabs = names(way.reducing), list[str]()
    if sizes.depth:
        *slabs, reducing[0] = sch.split(reducing[0], sizes.depth)
    outer = [*slabs, *tasks] if sizes.slab_tasks else [*tasks, *slabs]
    sch.reorder(*outer, row_tile, column_tile, *reducing, row, column)

    marker, update = plan.loop(column_task).var, block
    if not slabs:
        finish_results(plan, way, column_tile, marker)
    elif sizes.slab_tasks:
        update, tasks = sch.rfactor(slabs[0], 0), outer
        _follow(plan, [sch.cache_write(update, 0, "local")], column_tile, marker, unroll=True)
    else:
        epilogues, update = epilogues_of(plan, block), sch.rfactor(slabs[0], 0)
        _follow(plan, [block], column_tile, marker, unroll=True)
        _follow(plan, epilogues, tasks[-1], marker, unroll=False)
    for panel in sizes.packed:
        with plan.all_or_nothing():
            pack(plan, way, update, panel, sizes.width, None if more_rows else outer[-1], threads)
    for read in sizes.staged:
        with plan.all_or_nothing():
            stage(plan, way, update, read, outer[-1])
    sch.unroll(row)
    sch.vectorize(column)
    if threads and is_worth_threads(nest):
        plan.spread(tasks)
