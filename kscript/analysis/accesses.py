"""Reads and writes in terms of the loops that run them."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

from kscript.analysis.sites import CACHE_SIZE, Path, Site, loop_level, sites
from kscript.analysis.touches import Touch, touches, unchecked
from kscript.arith.convert import to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.arith.simplify import simplify
from kscript.ir.nodes import Buffer, Function
from kscript.ir.traverse import ExprMap, substitution


@dataclass(frozen=True, eq=False)
class Access:
    """The `number`th touch of the block at `site`."""

    site: Site
    touch: Touch
    number: int
    bind: ExprMap

    @cached_property
    def unmarked(self) -> "Access":
        return self if self.site.unmarked is self.site else accesses(self.site.unmarked)[self.number]

    @cached_property
    def path(self) -> Path:
        """The loops around the block, and then the block's own."""
        path, context = self.site.path, self.site.context
        for loop in self.touch.place.loops:
            level = loop_level(context, loop.var, self.bind(loop.start), self.bind(loop.stop), loop.kind)
            path, context = (*path, level), level.context
        return path

    @cached_property
    def context(self) -> Context:
        if self.unmarked is not self:
            return self.unmarked.context
        context = self.path[-1].context if self.touch.place.loops else self.site.context
        for condition in self.touch.place.conditions:
            context = context.assuming(self.bind(condition))
        return context

    @cached_property
    def indices(self) -> tuple[Poly, ...]:
        if self.unmarked is not self:
            return self.unmarked.indices
        indices = [to_poly(self.bind(unchecked(index))) for index in self.touch.indices]
        for level in reversed(self.path):
            if units := {var: start for var, (start, stop) in level.ranges.items() if (stop - start).constant == 1}:
                indices = [index.substitute(units) for index in indices]
        return tuple(simplify(index, self.context) for index in indices)

    @property
    def over_axes(self) -> "Access":
        return accesses(self.site.domain)[self.number]

    def tidy(self, poly: Poly) -> Poly:
        """Simplify a value that is made of this access's variables, turning whole positions back into fused loops."""
        poly = simplify(poly, self.context)
        for level in reversed(self.path):
            if level.index is not None and poly.variables.issuperset(level.ranges):
                last = next(reversed(level.ranges))
                folded = poly.substitute({last: Poly.of(last) + level.index - level.position})
                poly = simplify(folded, self.context) if folded.variables.isdisjoint(level.ranges) else poly
        return poly


Uses = tuple[Access, ...]


@lru_cache(CACHE_SIZE)
def accesses(site: Site) -> Uses:
    bind = substitution({axis.var: axis.binding for axis in site.block.axes})
    return tuple(Access(site, touch, number, bind) for number, touch in enumerate(touches(site.block.body)))


@lru_cache(8)
def uses_by_buffer(function: Function) -> dict[Buffer, Uses]:
    """Each buffer's accesses in source order. The function's inits must be hoisted."""
    found: dict[Buffer, list[Access]] = {}
    for site in sites(function):
        for access in accesses(site):
            found.setdefault(access.touch.buffer, []).append(access)
    return {buffer: tuple(uses) for buffer, uses in found.items()}


def changed_uses(function: Function, known: Function | None) -> list[Uses]:
    """Of the buffers that are not used in just the same way in `known`."""
    same = uses_by_buffer(known) if known else {}
    return [uses for buffer, uses in uses_by_buffer(function).items() if uses != same.get(buffer)]


def writes(uses: Uses) -> list[Access]:
    return [access for access in uses if access.touch.writes]


def reads(uses: Uses) -> list[Access]:
    return [access for access in uses if access.touch.reads]


def conflicting_pairs(uses: Uses) -> list[tuple[Access, Access]]:
    """The pairs with a write among them, in source order. A write is paired with itself too."""
    real = [access for access in uses if access.touch.reads or access.touch.writes]
    written = [n for n, access in enumerate(real) if access.touch.writes]
    pairs = {(min(n, other), max(n, other)): None for n in written for other in range(len(real))}
    return [(real[first], real[second]) for first, second in pairs]


def commute(first: Access, second: Access) -> bool:
    """Whether both are updates that may swap."""
    one, other = first.touch.update, second.touch.update
    if one is None or other is None or one.reducer != other.reducer:
        return False
    return one is other or len(one.cells) == len(other.cells) == 1
