"""Brings producers and consumers together, so that temporaries vanish or stay in cache."""

from collections.abc import Sequence
from itertools import takewhile

from kscript.analysis.accesses import Access, accesses, reads, uses_by_buffer
from kscript.analysis.inits import hoist_inits
from kscript.analysis.regions import unclamped
from kscript.analysis.rewrite import blocks_in
from kscript.analysis.sites import Site, shared_depth, sites
from kscript.arith.poly import Poly
from kscript.auto.nest import Nest, extent_of, is_box, names
from kscript.auto.patterns import mentions, operations
from kscript.auto.planner import Planner
from kscript.ir.nodes import Block, For, Function, LoopKind
from kscript.schedule.edit import site_for
from kscript.schedule.handles import outputs

_RECOMPUTED_OPERATIONS = 24  # what a cell may cost its consumers, in all, before keeping it is cheaper
_STRIP_ROWS = 16
_STRIP_ELEMENTS = 2048


def _top_loops(function: Function) -> list[For]:
    return [stmt for stmt in function.body if isinstance(stmt, For)]


def is_marked(nest: Nest) -> bool:
    """Whether the source says how to run it, beyond asking for threads on its outermost loop."""
    kinds = [loop.kind for loop in nest.loops.values() if not (loop is nest.loop and loop.kind is LoopKind.PARALLEL)]
    fused = any(level.index is not None for site in nest.sites for level in site.path[nest.depth :])
    return fused or any(kind is not LoopKind.SERIAL for kind in kinds)


def _is_map(function: Function, block: Block) -> bool:
    written = outputs(function, block)
    return len(written) == 1 and written[0] in function.temporaries and all(axis.kind == "S" for axis in block.axes)


def _readers(function: Function, block: Block) -> list[Access]:
    return reads(uses_by_buffer(hoist_inits(function))[outputs(function, block)[0]])


def _is_reread(read: Access) -> bool:
    """Whether many executions read each cell, as in a broadcast or a window."""
    own = read.over_axes
    loops = [level for level in own.path if level.ranges[level.var][1] - level.ranges[level.var][0] != 1]
    moving = [sum(level.var in index.variables for level in loops) for index in own.indices]
    in_window = any(axis.kind == "R" for axis in read.site.block.axes) and max(moving, default=0) > 1
    return in_window or not all(mentions(own, level.var) for level in loops)


def _pays_to_inline(site: Site, readers: list[Access], most_operations: int) -> bool:
    cost = operations(site.block.body)
    if any(level.kind is not LoopKind.SERIAL for level in site.path[shared_depth([site.path, readers[0].path]) :]):
        return False
    if any(map(_is_reread, readers)):
        return cost <= 1
    same_turn = all(read.site.path == site.path for read in readers)
    if same_turn and not any(axis.kind == "R" for read in readers for axis in read.site.block.axes):
        return len(readers) == 1
    return len(readers) == 1 or cost * len(readers) <= most_operations


def inline_producers(plan: Planner, most_operations: int = _RECOMPUTED_OPERATIONS) -> None:
    for name in reversed(plan.blocks()):
        function = plan.sch.function
        site = next(site for site in sites(function) if site.block.name == name)
        readers = _readers(function, site.block) if _is_map(function, site.block) else []
        if readers and site.path and _pays_to_inline(site, readers, most_operations):
            plan.attempt("compute_inline", name)


def independent_first(plan: Planner, nest: Nest) -> bool:
    """Move the independent loops of the chain outside the others. Returns whether that changed anything."""
    order = sorted(nest.chain, key=lambda loop: not nest.is_independent(loop))
    may_move = order != nest.chain and is_box(nest.chain) and not nest.scatters
    return may_move and plan.attempt("reorder", *names(order))


def _rows(nest: Nest) -> list[For]:
    return [] if is_marked(nest) else list(takewhile(nest.is_independent, nest.chain))


def _walk_together(first: Nest, second: Nest, one: For, other: For) -> bool:
    """Whether the two loops pick the same slice of every buffer that passes between the nests."""
    pairs = [
        (left, right)
        for left in first.accesses
        for right in second.accesses
        if left.touch.buffer is right.touch.buffer and (left.touch.writes or right.touch.writes)
    ]
    return (
        bool(pairs)
        and (extent_of(one), one.kind) == (extent_of(other), other.kind)
        and all(
            any(a.factor is one.var and b.factor is other.var for a, b in zip(left.indices, right.indices, strict=True))
            for left, right in pairs
        )
    )


def merge_rows(plan: Planner) -> None:
    """Merge the outer loops of nests that follow each other and work on the same rows."""
    for loop in _top_loops(plan.sch.function):
        if not is_marked(nest := plan.nest(loop.name)):
            independent_first(plan, nest)
    position = len(plan.sch.function.body) - 1
    while position > 0:
        position -= 1
        pair = plan.sch.function.body[position : position + 2]
        if len(loops := [stmt for stmt in pair if isinstance(stmt, For)]) == 2:
            first, second = (plan.nest(loop.name) for loop in loops)
            levels = zip(_rows(first), _rows(second), strict=False)
            if shared := list(takewhile(lambda level: _walk_together(first, second, *level), levels)):  # noqa: B023
                plan.attempt("merge", *names(shared[-1]))


def _halo_loop(nest: Nest, readers: Sequence[Access]) -> For | None:
    """The outermost row loop along which the readers see a window."""
    for loop in _rows(nest):
        offsets = {index for read in readers for index in read.indices if loop.var in index.variables}
        if len(offsets) > 1 or any(len(index.variables & nest.loops.keys()) > 1 for index in offsets):
            return loop
    return None


def _is_stage(function: Function, block: Block) -> bool:
    """A map or a filter: each of its operands follows all of its cells' axes, or else none."""
    written, spatial = outputs(function, block), [axis.var for axis in block.axes if axis.kind != "R"]
    if len(written) != 1 or written[0] not in function.temporaries or any(axis.kind == "O" for axis in block.axes):
        return False
    reads = accesses(site_for(function, block).domain)
    return len(spatial) == len(block.axes) or all(len({mentions(read, var) for var in spatial}) == 1 for read in reads)


def _strip_rows(loop: For, readers: Sequence[Access]) -> int:
    """Enough for the rows that neighbouring strips both compute to be a small share."""
    widest = 0
    for read in readers:
        for index in (unclamped(index) for index in read.indices if loop.var in index.variables):
            reach = read.context.upper(index - Poly.of(loop.var), read.context.ranges)
            widest = max(widest, _STRIP_ROWS if reach is None or reach.constant is None else reach.constant)
    return _STRIP_ROWS * (1 if widest <= 2 else 2 if widest < 8 else 4)


def _pipeline(function: Function, consumer: Nest) -> list[Block]:
    """The stages that only feed the nest, directly or through each other, last first."""
    served = {site.block.name for site in consumer.sites}
    stages = []
    earlier = function.body[: function.body.index(consumer.loop)]
    plain = [stmt for stmt in earlier if isinstance(stmt, For) and not is_marked(Nest(function, stmt.name))]
    for block in reversed(blocks_in(plain)):
        uses = uses_by_buffer(hoist_inits(function))[outputs(function, block)[0]] if _is_stage(function, block) else ()
        readers = [use for use in uses if use.site.block.name not in (block.name, f"{block.name}_init")]
        if readers and all(use.site.block.name in served and not use.touch.writes for use in readers):
            served.add(block.name)
            stages.append(block)
    return stages


def strip_pipelines(plan: Planner) -> None:
    """Compute the stages before a stencil in overlapping strips of its rows."""
    for name in reversed(names(_top_loops(plan.sch.function))):
        function = plan.sch.function
        if name not in names(_top_loops(function)) or function.body[0] is plan.loop(name):
            continue
        nest = plan.nest(name)
        stages = _pipeline(function, nest)
        made = {buffer for block in stages for buffer in outputs(function, block)}
        readers = [read for site in nest.sites for read in accesses(site) if read.touch.buffer in made]
        loop = _halo_loop(nest, readers)
        if loop is None or not all(mentions(read, row.var) for read in readers for row in _rows(nest)):
            continue
        is_last = loop is _rows(nest)[-1]
        size = _STRIP_ELEMENTS if is_last else _strip_rows(loop, readers)
        size = plan.knob(f"{name}.strip", size, (8, 16, 32, 64, 512, 4096))
        with plan.all_or_nothing():
            strip, _ = plan.sch.split(loop.name, size)
            for block in stages:
                plan.sch.compute_at(block.name, strip)
