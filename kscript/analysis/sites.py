"""Where each block stands: the loops around it and what they say about its indices.

Everything here is cached by identity, so after a step only the nests that it touched are analysed again.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, wraps
from typing import ParamSpec, TypeVar

from kscript.arith.convert import to_poly
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly, product
from kscript.errors import Error
from kscript.ir.nodes import Assert, Axis, Block, Expr, For, Function, LoopKind, Stmt, Unravel, Var

CACHE_SIZE = 1024

Range = tuple[Poly, Poly]
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Unproved(Error):
    """A property that a kernel needs does not hold, or could not be shown. The caller says what was attempted."""


@dataclass(frozen=True, slots=True, eq=False)
class Level:
    """A loop, or with an `index` the parts of a fused one. `context` holds inside it."""

    ranges: dict[Var, Range]
    context: Context
    kind: LoopKind = LoopKind.SERIAL
    index: Poly | None = None
    thread_axis: str = ""
    serial: "Level | None" = None  # the same loop without its mark

    @property
    def var(self) -> Var:
        return next(iter(self.ranges))

    @property
    def position(self) -> Poly:
        """The row-major position of the parts, which is what `index` equals."""
        return row_major(self.ranges.items())


Path = tuple[Level, ...]


def row_major(ranges: Iterable[tuple[Var, Range]]) -> Poly:
    total = Poly.of(0)
    for var, (_, extent) in ranges:
        total = total * extent + Poly.of(var)
    return total


@lru_cache(CACHE_SIZE)
def loop_level(outer: Context, var: Var, start: Expr, stop: Expr, kind: LoopKind, thread_axis: str = "") -> Level:
    if kind is not LoopKind.SERIAL:
        serial = loop_level(outer, var, start, stop, LoopKind.SERIAL, "")
        return replace(serial, kind=kind, thread_axis=thread_axis, serial=serial)
    bounds = to_poly(start), to_poly(stop)
    return Level({var: bounds}, outer.with_range(var, *bounds))


@lru_cache(CACHE_SIZE)
def _unravel_level(outer: Context, index: Expr, parts: tuple[Var, ...], extents: tuple[Expr, ...]) -> Level:
    ranges = {part: (Poly.of(0), to_poly(extent)) for part, extent in zip(parts, extents, strict=True)}
    context = outer.with_facts([product([extent for _, extent in ranges.values()]) - 1 - to_poly(index)])
    for part, bounds in ranges.items():
        context = context.with_range(part, *bounds)
    return Level(ranges, context, index=to_poly(index))


def level_of(stmt: For | Unravel, outer: Context) -> Level:
    if isinstance(stmt, For):
        return loop_level(outer, stmt.var, stmt.start, stmt.stop, stmt.kind, stmt.thread_axis)
    return _unravel_level(outer, stmt.index, stmt.parts, stmt.extents)


@dataclass(frozen=True, eq=False)
class Site:
    """A block under the loops of `path`. `root` is what the kernel's asserts say about its sizes."""

    block: Block
    path: Path
    root: Context

    def context_at(self, depth: int) -> Context:
        return self.path[depth - 1].context if depth else self.root

    @cached_property
    def unmarked(self) -> "Site":
        path = tuple(level.serial or level for level in self.path)
        return self if path == self.path else site_of(self.block, path, self.root)

    @cached_property
    def context(self) -> Context:
        """What holds wherever the block runs."""
        if self.unmarked is not self:
            return self.unmarked.context
        context = self.context_at(len(self.path))
        for condition in self.block.guard:
            context = context.assuming(condition)
        return context

    @cached_property
    def bindings(self) -> dict[Var, Poly]:
        return {axis.var: to_poly(axis.binding) for axis in self.block.axes}

    @cached_property
    def domain(self) -> "Site":
        """The block under one loop for each axis: all of its instances, whatever the schedule."""
        bounds = tuple((axis.var, axis.start, axis.stop) for axis in self.block.axes)
        return _domain(bounds, self.block.body, self.root)

    def depth_of(self, loop: Var) -> int | None:
        """How many levels enclose the body of `loop`, counting the parts that it unravels into."""
        depth = next((n + 1 for n, level in enumerate(self.path) if loop in level.ranges), None)
        while depth is not None and depth < len(self.path) and self.path[depth].index is not None:
            depth += 1
        return depth


@lru_cache(CACHE_SIZE)
def _domain(bounds: tuple[tuple[Var, Expr, Expr], ...], body: tuple[Stmt, ...], root: Context) -> Site:
    path: list[Level] = []
    for var, start, stop in bounds:
        path.append(loop_level(path[-1].context if path else root, var, start, stop, LoopKind.SERIAL))
    return Site(Block("", tuple(Axis(var, start, stop, var) for var, start, stop in bounds), body), tuple(path), root)


site_of = lru_cache(CACHE_SIZE)(Site)


def whatever_the_marks(analysis: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Cache an analysis of sites or accesses that does not care which loops are parallel, vectorized or unrolled."""
    cached = lru_cache(2 * CACHE_SIZE)(analysis)

    @wraps(analysis)
    def lookup(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return cached(*[getattr(argument, "unmarked", argument) for argument in args])

    vars(lookup).update(cache_clear=cached.cache_clear, cache_info=cached.cache_info)  # so that it can be emptied too
    return lookup


def root_context(requires: tuple[Assert, ...]) -> Context:
    """What a variant declines is left out, so that the proofs about its schedule are not made twice."""
    return _context_of(tuple(requirement for requirement in requires if requirement.failure != "decline"))


@lru_cache(CACHE_SIZE)
def _context_of(requires: tuple[Assert, ...]) -> Context:
    context = Context()
    for requirement in requires:
        context = context.assuming(requirement.condition)
    return context


@lru_cache(CACHE_SIZE)
def _walk(stmt: Stmt, path: Path, root: Context) -> tuple[Site, ...]:
    if isinstance(stmt, Block):
        return (site_of(stmt, path, root),)
    assert isinstance(stmt, (For, Unravel))
    inner = (*path, level_of(stmt, path[-1].context if path else root))
    return tuple(site for child in stmt.body for site in _walk(child, inner, root))


def nest_sites(nest: Stmt, root: Context) -> tuple[Site, ...]:
    return _walk(nest, (), root)


@lru_cache(8)
def sites(function: Function) -> tuple[Site, ...]:
    """In source order."""
    root = root_context(function.requires)
    return tuple(site for nest in function.body for site in nest_sites(nest, root))


def changed_sites(function: Function, known: Function | None) -> list[Site]:
    same = set(sites(known) if known else ())
    return [site for site in sites(function) if site not in same]


def shared_depth(paths: Sequence[Path]) -> int:
    """How many levels all the paths have in common."""
    for depth, levels in enumerate(zip(*paths, strict=False)):
        if any(level.var is not levels[0].var for level in levels):
            return depth
    return min(map(len, paths))


def variables_of(levels: Iterable[Level]) -> list[Var]:
    return [var for level in levels for var in level.ranges]


def feeding(path: Path, polys: Iterable[Poly]) -> set[Var]:
    """The loops and parts that `polys` depend on. The pieces of a fused loop feed each of its parts."""
    found: set[Var] = {var for poly in polys for var in poly.variables if var.role == "index"}
    for level in reversed(path):
        if level.index is not None and not found.isdisjoint(level.ranges):
            found |= {var for var in level.index.variables if var.role == "index"}
    return found
