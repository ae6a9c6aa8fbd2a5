"""New loops for a block that moves: over what its consumers need, or over what its producer has made."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from kscript.analysis.accesses import Access, accesses, writes
from kscript.analysis.inits import hoisted_site
from kscript.analysis.regions import extremes, hull
from kscript.analysis.sites import Path, Site, Unproved, level_of, site_of, variables_of
from kscript.analysis.storage import writer_axes
from kscript.analysis.tiles import Tile, tile_of
from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly, ceil_div, maximum, minimum
from kscript.arith.simplify import simplify
from kscript.ir.build import ZERO
from kscript.ir.nodes import Axis, Block, For, Stmt, Unravel, Var
from kscript.ir.traverse import written_buffers


class Nest:
    """Collects loops, outermost first, and the values that they give a block's axes."""

    def __init__(self, block: Block, context: Context, keep_units: bool = False) -> None:
        self.block, self.context = block, context
        self.bindings: dict[Var, Poly] = {}
        self.facts: list[Poly] = []
        self._keep_units = keep_units
        self._headers: list[For | Unravel] = []

    def add(self, header: For | Unravel) -> None:
        self._headers.append(header)
        self.context = level_of(header, self.context).context

    def variable(self, axis: Axis) -> Var:
        return Var(f"{self.block.name}_{axis.var.name.removeprefix('v') or 'v'}")

    def loop(self, axis: Axis, start: Poly, extent: Poly) -> Poly:
        if extent == 1 and not self._keep_units:
            return start
        self.add(For(var := self.variable(axis), ZERO, to_expr(extent), ()))
        return start + Poly.of(var)

    def domain(self, axis: Axis) -> tuple[Poly, Poly]:
        start, stop = (to_poly(bound).substitute(self.bindings) for bound in (axis.start, axis.stop))
        if start.has_data or stop.has_data:
            raise Unproved(f"the range of axis {axis.var.name} is too involved to follow")
        return start, stop

    def bind_whole(self, axis: Axis) -> None:
        start, stop = self.domain(axis)
        self.bindings[axis.var] = self.loop(axis, start, stop - start)

    def finish(self) -> Stmt:
        """The block under the loops, guarded where they reach beyond its axes."""
        limits = []
        for axis in self.block.axes:
            start, stop = self.domain(axis)
            limits += [self.bindings[axis.var] - start, stop - 1 - self.bindings[axis.var]]
        guard, context = [], self.context
        for fact in (*self.facts, *limits):
            if not context.proves(fact):
                guard.append(to_condition(fact))
                context = context.with_facts([fact])
        axes = tuple(replace(axis, binding=to_expr(self.bindings[axis.var])) for axis in self.block.axes)
        nest: Stmt = replace(self.block, axes=axes, guard=tuple(guard))
        for header in reversed(self._headers):
            nest = replace(header, body=(nest,))
        return nest


def _outer_guards(site: Site, depth: int) -> list[Poly]:
    tile = tile_of(site, depth)
    return [fact for fact in tile.facts if fact.variables.isdisjoint(tile.ranges)]


def _threads_that_share(block: Block, path: Path) -> set[Var]:
    """The loops and parts that pick a thread within a GPU's block, if `block` fills a shared tile for all of them."""
    if not any(buffer.scope == "shared" for buffer in written_buffers(block.body)):
        return set()
    found = {level.var for level in path if level.thread_axis.startswith(("threadIdx", "vthread"))}
    for level in path:
        if level.index is not None and all(var in found or var.role != "index" for var in level.index.variables):
            found.update(level.ranges)
    return found


def _for_all(threads: set[Var], spans: list[tuple[Poly, Poly]], outer: Context) -> list[tuple[Poly, Poly]]:
    ends = [(outer.lower(low, threads), outer.upper(high, threads)) for low, high in spans]
    widened = [(low, high) for low, high in ends if low is not None and high is not None]
    return widened if len(widened) == len(spans) else spans


def nest_for_readers(block: Block, readers: Sequence[Access], depth: int, keep_units: bool = False) -> Stmt:
    """Loops that run the instances of `block` which `readers` need in one iteration at `depth`."""
    first = readers[0].site
    outer = first.context_at(depth)
    stores = writes(accesses(hoisted_site(site_of(block, (), first.root)).domain))
    needs = [
        (writer_axes(store, read.over_axes.indices), read)
        for store in stores
        for read in readers
        if read.touch.buffer is store.touch.buffer
    ]
    nest = Nest(block, outer, keep_units)
    together = _threads_that_share(block, first.path[:depth])
    for axis in block.axes:
        spans = [extremes(needed[axis.var], read, depth) if axis.var in needed else None for needed, read in needs]
        if None in spans:
            nest.bind_whole(axis)
            continue
        needed_spans = [span for span in spans if span]
        start, extent = hull(_for_all(together, needed_spans, outer), outer)
        if start.is_fixed and extent.is_fixed:
            lowest, stop = nest.domain(axis)
            clipped = simplify(maximum(start, lowest), first.root), simplify(minimum(start + extent, stop), first.root)
            # A constant extent is worth more than an exact one.
            if extent.constant is None or (clipped[1] - clipped[0]).constant is not None:
                start, extent = clipped[0], clipped[1] - clipped[0]
        nest.bindings[axis.var] = nest.loop(axis, start, extent)
    guards = [_outer_guards(read.site, depth) for read in readers]
    nest.facts = [fact for fact in guards[0] if all(fact in others for others in guards)]
    nest.facts = [fact for fact in nest.facts if fact.variables.isdisjoint(together)]
    return nest.finish()


class _Mirror:
    """Copies into a nest those loops of a producer's tile that its values depend on."""

    def __init__(self, tile: Tile, nest: Nest) -> None:
        self._tile, self._nest = tile, nest
        self.copies: dict[Var, Poly] = {}

    def value(self, poly: Poly, axis: Axis) -> Poly:
        for var in self._tile.ranges:
            if var in poly.variables and var not in self.copies:
                self._copy(var, axis)
        if (copied := poly.substitute(self.copies)).has_data:
            raise Unproved("the loops of its producer are too involved to follow")
        return copied

    def _copy(self, var: Var, axis: Axis) -> None:
        fused = next((entry for entry in self._tile.fused if var in entry[1]), None)
        if fused is None:
            start, stop = (self.value(bound, axis) for bound in self._tile.ranges[var])
            self.copies[var] = self._nest.loop(axis, start, stop - start)
            return
        index = to_expr(self.value(fused[0], axis))
        extents = tuple(to_expr(self.value(self._tile.ranges[part][1], axis)) for part in fused[1])
        parts = tuple(Var(part.name) for part in fused[1])
        self.copies.update(zip(fused[1], map(Poly.of, parts), strict=True))
        self._nest.add(Unravel(index, parts, extents, ()))

    def guards(self) -> list[Poly]:
        dropped = self._tile.ranges.keys() - self.copies
        return [fact.substitute(self.copies) for fact in self._tile.facts if fact.variables.isdisjoint(dropped)]


def _last_needed(axis: Axis, values: Iterable[tuple[Poly | None, Access]]) -> tuple[int, Poly] | None:
    """`(step, offset)` if the furthest producer instance that an instance waits for is at `step * axis + offset`."""
    steps, offsets = set(), []
    for value, read in values:
        own = read.over_axes
        linear = None if value is None else own.tidy(value).linear_in(axis.var)
        if linear is None or not linear[0].constant:
            return None
        window = {each.var for each in read.site.block.axes if each.kind == "R"}
        window |= set(variables_of(own.path[len(own.site.block.axes) :]))
        offset = own.context.upper(linear[1], window - {axis.var})
        if offset is None or not offset.is_fixed:
            return None
        steps.add(linear[0].constant)
        offsets.append(offset)
    return (steps.pop(), reduce(maximum, offsets)) if len(steps) == 1 else None


def nest_following(
    block: Block, producer: Site, depth: int, follows: Mapping[Var, tuple[Var, int, Poly]], keep_units: bool = False
) -> Stmt:
    """Loops for the instances of `block` that one iteration of `producer` at `depth` completes.

    `follows` maps an axis to the producer's axis that equals `step * axis + offset`. Other axes run whole.
    """
    tile = tile_of(producer, depth)
    nest = Nest(block, tile.outer, keep_units)
    mirror = _Mirror(tile, nest)
    for axis in block.axes:
        if axis.var not in follows:
            nest.bind_whole(axis)
            continue
        source, step, offset = follows[axis.var]
        made = tile.bindings[source] - offset
        if abs(step) == 1:
            nest.bindings[axis.var] = mirror.value(made * step, axis)
            continue
        low, high = tile.context().lower(made, tile.ranges), tile.context().upper(made, tile.ranges)
        if low is None or high is None or step < 0:
            raise Unproved(f"the part of axis {axis.var.name} that each iteration completes cannot be worked out")
        start = simplify(ceil_div(low, step), tile.outer)
        value = nest.bindings[axis.var] = nest.loop(axis, start, ceil_div(high - low + 1, step))
        nest.facts.append(high - value * step)
    nest.facts += mirror.guards()
    return nest.finish()


def same_axes(axes: Iterable[Axis]) -> dict[Var, tuple[Var, int, Poly]]:
    return {axis.var: (axis.var, 1, Poly.of(0)) for axis in axes}


def axes_following(readers: Sequence[Access], store: Access) -> dict[Var, tuple[Var, int, Poly]]:
    """How the axes of the block with these reads keep pace with those of the block that makes `store`."""
    needs = [(writer_axes(store, read.over_axes.indices), read) for read in readers]
    follows: dict[Var, tuple[Var, int, Poly]] = {}
    for source in store.site.block.axes:
        for axis in sorted(readers[0].site.block.axes, key=lambda axis: axis.kind == "R"):
            pace = _last_needed(axis, ((needed.get(source.var), read) for needed, read in needs))
            if pace is not None and axis.var not in follows:
                follows[axis.var] = (source.var, *pace)
                break
    return follows
