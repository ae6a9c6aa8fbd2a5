"""A loop and everything in it, as the rules see it."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from math import prod

from kscript.analysis.accesses import Access, accesses, commute, conflicting_pairs, uses_by_buffer
from kscript.analysis.conflicts import free_loops
from kscript.analysis.inits import hoist_inits
from kscript.analysis.rewrite import loops_in
from kscript.analysis.sites import Site, sites
from kscript.analysis.storage import sharing_depth
from kscript.arith.convert import is_pure, to_poly
from kscript.arith.poly import Poly, product
from kscript.auto.patterns import USUAL_EXTENT, lane_cost, operations
from kscript.ir.nodes import For, Function, Var, While
from kscript.ir.traverse import find, variables


def extent_of(loop: For) -> Poly:
    return to_poly(loop.stop) - to_poly(loop.start)


def volume(loops: Iterable[For]) -> Poly:
    return product([extent_of(loop) for loop in loops])


def is_box(loops: Sequence[For]) -> bool:
    """Whether no range depends on another of the loops."""
    return variables(*(bound for loop in loops for bound in (loop.start, loop.stop))).isdisjoint(lp.var for lp in loops)


def names(loops: Iterable[For]) -> list[str]:
    return [loop.name for loop in loops]


class Nest:
    """`chain` is the loop and those that it holds alone; `children` are the loops directly inside the last of them."""

    def __init__(self, function: Function, name: str) -> None:
        self.function = function
        self.loop = next(loop for loop in loops_in(function.body) if loop.name == name)
        self.chain = [self.loop]
        while len(self.chain[-1].body) == 1 and isinstance(inner := self.chain[-1].body[0], For):
            self.chain.append(inner)
        self.children = [stmt for stmt in self.chain[-1].body if isinstance(stmt, For)]
        self.loops = {loop.var: loop for loop in loops_in([self.loop])}
        self.sites = [site for site in sites(function) if site.depth_of(self.loop.var)]
        self.depth = next(n for n, level in enumerate(self.sites[0].path) if level.var is self.loop.var)
        self.outer_loops = sum(level.index is None for level in self.sites[0].path[: self.depth])
        self.accesses = [access for site in self.sites for access in accesses(site)]
        self.arrays = [access for access in self.accesses if not self._is_register(access)]

    def _is_register(self, access: Access) -> bool:
        """Whether it is a scalar of the source that lives inside the nest, however it is indexed."""
        if access.touch.private_depth is not None or access.touch.buffer.scope != "local":
            return access.touch.private_depth is not None
        hoisted = hoist_inits(self.function)
        return sharing_depth(hoisted, uses_by_buffer(hoisted)[access.touch.buffer]) > self.depth

    @cached_property
    def _carried(self) -> tuple[set[Var], set[Var]]:
        """The loops along which updates meet, and those along which other accesses may."""
        hoisted = hoist_inits(self.function)
        reducing: set[Var] = set()
        ordered: set[Var] = set()
        for buffer in dict.fromkeys(access.touch.buffer for access in self.accesses if access.touch.writes):
            uses = uses_by_buffer(hoisted)[buffer]
            depth = max(self.depth, sharing_depth(hoisted, uses))
            for first, second in conflicting_pairs(tuple(use for use in uses if use.site.depth_of(self.loop.var))):
                (reducing if commute(first, second) else ordered).update(free_loops(first, second, depth) or ())
        return reducing - ordered, ordered

    def reduces(self, loop: For) -> bool:
        return loop.var in self._carried[0]

    def is_ordered(self, loop: For) -> bool:
        return loop.var in self._carried[1]

    def is_independent(self, loop: For) -> bool:
        """Whether the loop could stand anywhere in the nest, and run in parallel there."""
        return not self.reduces(loop) and not self.is_ordered(loop)

    @property
    def scatters(self) -> bool:
        """Whether the outermost loop reduces into cells that data picks, as in a histogram."""
        updates = (access for access in self.arrays if access.touch.update)
        return any(index.has_data for update in updates for index in update.indices) and self.reduces(self.loop)

    @property
    def loops_over_data(self) -> bool:
        """Whether a block has a loop whose length data decides, over its own part of an array or its own range."""
        inside = [stmt for site in self.sites for stmt in site.block.body]
        around = {level.var for site in self.sites for level in site.path}
        own = {loop.var for loop in loops_in(inside)}
        moved = (frozenset().union(*(index.variables for index in access.indices)) for access in self.arrays)
        has_rows = any(each & own and each & around for each in moved)
        is_ragged = not all(is_pure(loop.start, loop.stop) for loop in loops_in(inside))
        return (has_rows or is_ragged) and not find(While, inside)

    def loops_of(self, site: Site) -> list[For]:
        return [self.loops[level.var] for level in site.path[self.depth :] if level.index is None]

    def repeats(self, place: Site | Access, outside: Collection[For] = ()) -> int:
        """About how often a block or an access runs in one iteration of the `outside` loops."""
        inner = (self.loops.get(level.var) for level in place.path[self.depth :])
        extents = (extent_of(loop).constant for loop in inner if loop and loop not in outside)
        return prod(USUAL_EXTENT if extent is None else max(extent, 1) for extent in extents)

    def work(self, outside: Collection[For] = ()) -> int:
        """About how many instructions one iteration of the `outside` loops takes."""
        return sum(self.repeats(site, outside) * max(operations(site.block.body), 1) for site in self.sites)

    def lane_cost(self, loop: For) -> int:
        """The cost of the accesses under `loop`, if it runs across the lanes of a vector."""
        return sum(
            self.repeats(access) * lane_cost(access, loop.var) for access in self.arrays if self.under(access, loop)
        )

    def under(self, access: Access, loop: For) -> bool:
        return any(level.var is loop.var for level in access.path)

    @property
    def element_bytes(self) -> int:
        """Of the widest array."""
        return max((access.touch.buffer.dtype.bytes for access in self.arrays), default=4)
