"""The hardware axes of one launch, and the first step: every loop that is bound to one takes that axis's variable."""

from dataclasses import dataclass, field, replace
from math import prod

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly, maximum
from kscript.errors import ScheduleError
from kscript.ir.build import ONE, ZERO, is_const
from kscript.ir.launches import AXIS_LIMITS, BLOCK_AXES, MOST_THREADS, THREAD_AXES, host_can_evaluate
from kscript.ir.nodes import Allocate, Binary, Body, Buffer, Compare, Const, Expr, For, LoopKind, Stmt, Var
from kscript.ir.tensor_cores import TENSOR_INTRINSICS
from kscript.ir.traverse import find, map_bodies, substitute
from kscript.lower.gpu.leaves import Path, below, guarded, leaves, loops_in, scope_at
from kscript.lower.scopes import Scope

LANES = "threadIdx.x"  # the axis that a tensorized loop takes for itself


@dataclass(slots=True)
class Threads:
    """A *marker* is a loop over the whole of a thread axis, with that axis's variable. Its iterations do not race.

    `copies` says along which axes threads have their own cells of a buffer; with all of them it is private.
    `outer` are the loops that blockIdx.x runs too, as its higher digits.
    `scratch` are the buffers that the host is to allocate, and `synchronised` those whose barriers are in place.
    """

    loops: dict[str, For]
    scope: Scope
    outer: tuple[For, ...] = ()
    copies: dict[Buffer, frozenset[str]] = field(default_factory=dict)
    scratch: list[Buffer] = field(default_factory=list)
    synchronised: set[Buffer] = field(default_factory=set)

    @property
    def axes(self) -> frozenset[str]:
        """Those along which a block has several threads."""
        return frozenset(axis for axis in THREAD_AXES if self.extent(axis) > 1)

    def extent(self, axis: str) -> int:
        return to_poly(self.loops[axis].stop).constant or 0 if axis in self.loops else 1

    def id(self, axis: str) -> Var:
        return self.loops[axis].var

    def is_marker(self, stmt: Stmt) -> bool:
        return isinstance(stmt, For) and stmt.thread_axis in self.loops and stmt.var is self.id(stmt.thread_axis)

    def marked(self, path: Path) -> frozenset[str]:
        return frozenset(loop.thread_axis for loop in loops_in(path) if self.is_marker(loop)) & self.axes

    def covered(self, path: Path, buffer: Buffer) -> frozenset[str]:
        """The axes along which threads that are at `path` keep out of each other's cells of `buffer`."""
        return self.marked(below(path, buffer)) | self.copies.get(buffer, frozenset())

    def mark(self, axes: frozenset[str], body: Body) -> Body:
        for axis in sorted(axes):
            body = (replace(self.loops[axis], body=body),)
        return body

    def places(self, axes: frozenset[str]) -> list[tuple[Expr, Expr]]:
        """The variable and the extent of each, with the fastest last."""
        return [(self.id(axis), self.loops[axis].stop) for axis in sorted(axes, reverse=True)]

    def first(self, axes: frozenset[str]) -> list[Expr]:
        """The conditions that pick one thread along these axes."""
        return [Compare("eq", self.id(axis), ZERO) for axis in sorted(axes)]

    def take_over(self, loop: For) -> Body:
        """The body of a bound loop in terms of its axis, guarded where the axis is longer."""
        axis = self.loops[loop.thread_axis]
        extent = to_poly(loop.stop) - to_poly(loop.start)
        value = axis.var if is_const(loop.start, 0) else Binary("add", axis.var, loop.start)
        guard = [] if extent == to_poly(axis.stop) else [Compare("lt", axis.var, to_expr(extent))]
        return guarded(substitute(loop.body, {loop.var: value}), guard)

    def launch(self, body: Body) -> Stmt:
        for loop in reversed((*self.outer, *self.loops.values())):
            body = (replace(loop, body=body),)
        stmt = body[0]
        for buffer in self.scratch:
            stmt = Allocate(buffer, (stmt,))
        return stmt


def is_higher_digit(loop: For) -> bool:
    """Whether the loop and the one that it holds alone share blockIdx.x."""
    inner = loop.body[0]
    return len(loop.body) == 1 and isinstance(inner, For) and loop.thread_axis == inner.thread_axis == "blockIdx.x"


def _widest(loop: For, path: Path, scope: Scope) -> Poly:
    axis, moving = loop.thread_axis, [each.var for each in loops_in(path)]
    widest = scope_at(path, scope).context.upper(to_poly(loop.stop) - to_poly(loop.start), moving)
    if axis in THREAD_AXES and widest is not None and widest.constant is None:
        widest = scope.context.upper(widest, widest.variables)
    if widest is None or (widest.constant is None and axis in THREAD_AXES) or not host_can_evaluate(to_expr(widest)):
        needed = "a constant" if axis in THREAD_AXES else "a formula of the sizes"
        hint = f"Split it: outer, inner = split({loop.name!r}, [None, 128]), and bind outer to blockIdx.x."
        raise ScheduleError(
            f"loop {loop.name} is bound to {axis}, but its extent is not {needed}", loop.span, hint=hint
        )
    if (widest.constant or 0) > AXIS_LIMITS[axis]:
        problem = f"loop {loop.name} needs {widest.constant:,} values of {axis}, and a GPU has {AXIS_LIMITS[axis]:,}"
        raise ScheduleError(problem, loop.span)
    return widest


def find_threads(body: Body, scope: Scope) -> tuple[Threads, Body]:
    """Also gives the body without the loops that are `outer`."""
    outer: list[For] = []
    while len(body) == 1 and isinstance(body[0], For) and is_higher_digit(body[0]):
        outer.append(body[0])
        body, scope = outer[-1].body, scope.inside(outer[-1])
    extents: dict[str, Poly] = {}
    seen: set[For] = set()
    for _, path in leaves(body):
        for depth, loop in enumerate(path):
            if isinstance(loop, For) and loop.thread_axis in AXIS_LIMITS and loop not in seen:
                seen.add(loop)
                widest = _widest(loop, path[:depth], scope)
                extents[loop.thread_axis] = maximum(extents.get(loop.thread_axis, widest), widest)
    if tensorized := next((loop for loop in find(For, body) if loop.intrinsic), None):
        if LANES in extents:
            hint = "Bind the loop over warps to threadIdx.y. Shared tiles are filled together without any binding."
            raise ScheduleError(f"loop {tensorized.name} is tensorized, which takes {LANES} for itself", hint=hint)
        extents[LANES] = Poly.of(TENSOR_INTRINSICS[tensorized.intrinsic].threads)
    loops = {}
    for axis in (*BLOCK_AXES[::-1], *THREAD_AXES[::-1]):
        if axis in extents or axis == "blockIdx.x":
            stop = to_expr(extents[axis]) if axis in extents else ONE
            stop = Const(max(stop.value, 0)) if isinstance(stop, Const) else stop
            loops[axis] = For(Var(axis.replace("Idx.", "_")), ZERO, stop, (), LoopKind.THREAD, axis)
            scope = scope.inside(loops[axis])
    threads = Threads(loops, scope, tuple(outer))
    if prod(counts := [threads.extent(axis) for axis in THREAD_AXES]) > MOST_THREADS:
        shape = " x ".join(map(str, counts))
        raise ScheduleError(f"a block would have {shape} = {prod(counts)} threads, and a GPU allows {MOST_THREADS}")
    return threads, body


def bind_axes(body: Body, threads: Threads, taken: frozenset[str] = frozenset()) -> Body:
    """A loop inside another on the same axis is left for `sharing`."""
    result: list[Stmt] = []
    for stmt in body:
        axis = stmt.thread_axis if isinstance(stmt, For) else ""
        if isinstance(stmt, For) and axis in threads.loops and axis not in taken:
            inner = bind_axes(threads.take_over(stmt), threads, taken | {axis})
            result += threads.mark(frozenset([axis]), inner) if axis in THREAD_AXES else inner
        elif isinstance(stmt, (For, Allocate)):
            result.append(map_bodies(stmt, lambda inner: bind_axes(inner, threads, taken)))
        else:
            result.append(stmt)
    return tuple(result)
