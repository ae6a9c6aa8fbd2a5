"""Which instances of a block one iteration of its outer loops runs, found by undoing the splits and fuses inside."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations

from kscript.analysis.sites import Range, Site, row_major, variables_of, whatever_the_marks
from kscript.arith.convert import to_facts
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly, product
from kscript.arith.simplify import rejoin, simplify
from kscript.arith.solve import solve
from kscript.ir.nodes import Var


@dataclass(slots=True, eq=False)
class Tile:
    """The fewest loops that run the same instances as a block's inner loops, as often, though in another order.

    Each of `fused` is an index and the parts whose row-major position it equals. `facts` are the guards; the tile is
    `exact` unless some guard is not a comparison of indices.
    """

    outer: Context
    ranges: dict[Var, Range]
    bindings: dict[Var, Poly]
    facts: list[Poly] = field(default_factory=list)
    fused: list[tuple[Poly, tuple[Var, ...]]] = field(default_factory=list)
    exact: bool = True

    def context(self) -> Context:
        context = self.outer
        for var, bounds in self.ranges.items():
            context = context.with_range(var, *bounds)
        return context.with_facts(self.facts)

    def links(self) -> list[tuple[Poly, Poly]]:
        return [(index, row_major((part, self.ranges[part]) for part in parts)) for index, parts in self.fused]

    def _loops(self) -> list[Var]:
        return [var for var in self.ranges if not any(var in parts for _, parts in self.fused)]

    def _indices(self) -> list[Poly]:
        return [*self.bindings.values(), *(index for index, _ in self.fused)]

    def _everything(self) -> Iterator[Poly]:
        yield from (*self._indices(), *self.facts)
        yield from (bound for bounds in self.ranges.values() for bound in bounds)

    def _substitute(self, var: Var, value: Poly) -> None:
        new = {var: value}
        self.bindings = {axis: poly.substitute(new) for axis, poly in self.bindings.items()}
        self.facts = [fact.substitute(new) for fact in self.facts]
        self.fused = [(index.substitute(new), parts) for index, parts in self.fused]
        self.ranges = {v: (start.substitute(new), stop.substitute(new)) for v, (start, stop) in self.ranges.items()}

    def _drop_unit_loop(self) -> bool:
        for var, (start, stop) in self.ranges.items():
            if stop - start == 1:
                del self.ranges[var]
                self._substitute(var, start)
                self.fused = [(index, tuple(part for part in parts if part is not var)) for index, parts in self.fused]
                return True
        return False

    def _absorb_guard(self) -> bool:
        for fact in self.facts:
            fact_in_units = fact.scaled_down(fact.content)
            moving = fact_in_units.part_with(self.ranges)
            sign = 1 if moving.factor is not None else -1
            var = (moving * sign).factor
            if not moving.terms and self.outer.proves(fact):
                self.facts.remove(fact)
                return True
            if isinstance(var, Var) and var in self._loops():
                start, stop = self.ranges[var]
                rest = fact_in_units - moving
                slack = start + rest if sign > 0 else rest + 1 - stop
                if self.outer.proves(slack) or self.outer.proves(-slack):
                    if not self.outer.proves(slack):
                        self.ranges[var] = (-rest, stop) if sign > 0 else (start, rest + 1)
                    self.facts.remove(fact)
                    return True
        return False

    def _unsplit(self) -> bool:
        loops = self._loops()
        for index in self._indices():
            for high, low in permutations([var for var in loops if var in index.variables], 2):
                (first, last), (start, stop) = self.ranges[high], self.ranges[low]
                extent = stop - start
                if not extent.terms or index.split(high)[0] != index.split(low)[0] * extent:
                    continue
                if not (start.variables | stop.variables).isdisjoint(self.ranges) or low in (last - first).variables:
                    continue
                merged = {low: Poly.of(low) - Poly.of(high) * extent}
                if any(high in poly.substitute(merged).variables for poly in self._everything()):
                    continue
                if self.outer.proves(extent) or self.outer.proves(last - first):
                    self._substitute(low, merged[low])
                    earlier, later = sorted((high, low), key=loops.index)
                    bounds = first * extent + start, last * extent + start
                    kept = ((var, old) for var, old in self.ranges.items() if var is not earlier)
                    self.ranges = dict((low, bounds) if var is later else (var, old) for var, old in kept)
                    return True
        return False

    def _unfuse(self) -> bool:
        for entry in self.fused:
            index, parts = entry
            var = index.factor
            if not parts:
                self.facts += [index, -index]
            elif (
                not isinstance(var, Var)
                or var not in self._loops()
                or sum(var in poly.variables for poly in self._everything()) > 1
            ):
                continue
            else:
                start, stop = self.ranges[var]
                if start != 0 or not self.outer.proves(stop - product([self.ranges[part][1] for part in parts])):
                    continue
                del self.ranges[var]
            self.fused.remove(entry)
            return True
        return False

    def reduce(self) -> None:
        while self._drop_unit_loop() or self._absorb_guard() or self._unfuse() or self._unsplit():
            pass


@whatever_the_marks
def tile_of(site: Site, depth: int) -> Tile:
    inner = site.path[depth:]
    tile = Tile(site.context_at(depth), {v: r for level in inner for v, r in level.ranges.items()}, site.bindings)
    tile.fused = [(level.index, tuple(level.ranges)) for level in inner if level.index is not None]
    for facts in map(to_facts, site.block.guard):
        tile.facts += facts or []
        tile.exact &= facts is not None
    tile.reduce()
    return tile


@whatever_the_marks
def instances(site: Site, depth: int) -> tuple[Poly, ...] | None:
    """Facts over the axes and outer loops that hold for just the instances that run; None unless each runs once."""
    tile = tile_of(site, depth)
    equations = [(binding, Poly.of(axis)) for axis, binding in tile.bindings.items()]
    values = solve(equations, tile.ranges, tile.context(), tile.links())
    if not tile.exact or len(values) < len(tile.ranges):
        return None
    gaps = [left - right for left, right in equations + tile.links()]
    facts = [*tile.facts, *gaps, *(-gap for gap in gaps)]
    for var, (start, stop) in tile.ranges.items():
        facts += [Poly.of(var) - start, stop - 1 - Poly.of(var)]
    return tuple(dict.fromkeys(fact for fact in (rejoin(fact.substitute(values)) for fact in facts) if fact.terms))


@whatever_the_marks
def is_whole(site: Site) -> bool:
    """Whether every instance of the block runs exactly once."""
    facts = instances(site, 0)
    context = site.domain.context
    return facts is not None and all(context.proves(simplify(fact, context)) for fact in facts)


@whatever_the_marks
def stays_in_domain(site: Site) -> bool:
    """Whether the bindings only ever name instances of the block."""

    def holds(context: Context, bindings: dict[Var, Poly]) -> bool:
        for level in site.domain.path:
            start, stop = (bound.substitute(bindings) for bound in level.ranges[level.var])
            if not context.proves(bindings[level.var] - start, stop - 1 - bindings[level.var]):
                return False
        return True

    tile = tile_of(site, 0)
    return holds(tile.context(), tile.bindings) or holds(site.context, site.bindings)


@whatever_the_marks
def loop_values(site: Site) -> dict[Var, Poly]:
    """The loops around the block as functions of its axes, as far as these determine them."""
    equations = [(binding, Poly.of(axis)) for axis, binding in site.bindings.items()]
    links = [(level.index, level.position) for level in site.path if level.index is not None]
    return solve(equations, variables_of(site.path), site.context, links)
