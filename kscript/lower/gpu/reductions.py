"""Reductions across the threads of a block: a private part in each, then shuffles, then an exchange between warps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO, any_of
from kscript.ir.dtypes import DTYPES
from kscript.ir.launches import THREAD_AXES, WARP, can_be_gathered
from kscript.ir.nodes import (
    Block,
    Body,
    Buffer,
    Call,
    Compare,
    Const,
    Effect,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Reduce,
    Stmt,
    Store,
    Var,
)
from kscript.ir.reducers import REDUCERS
from kscript.ir.traverse import find, rewrite_statements, variables
from kscript.lower.gpu.leaves import Path, allocating, below, leaf, leaves, loops_in
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import uses

_MOST_UNROLLED_GROUPS = 32
_TOTAL = "<total>"  # the name of a leaf that applies what has been gathered


@dataclass(frozen=True, slots=True)
class Gather:
    """The threads along `axes` all update the same cells. Their parts join after `around`, which is at `path`."""

    update: Reduce
    axes: frozenset[str]
    around: Stmt
    path: Path


def gathers(block: Block, path: Path, threads: Threads) -> Iterator[Gather]:
    for update in find(Reduce, block.body):
        is_part = threads.copies.get(update.cells[0].buffer) == threads.axes
        if is_part or block.name == _TOTAL or not can_be_gathered(update, block.body):
            continue
        fixing, buffers = variables(*update.cells), {cell.buffer for cell in update.cells}
        inside = min((below(path, buffer) for buffer in buffers), key=len)
        axes = frozenset(axis for axis in threads.marked(inside) if threads.id(axis) not in fixing)
        if not axes:
            continue
        depth = len(path)
        while depth > len(path) - len(inside):
            outer = path[depth - 1]
            moves = isinstance(outer, For) and outer.var in fixing and not threads.is_marker(outer)
            if moves or any(use.cell.buffer in buffers and use.stmt is not update for use in uses(outer.body)):
                break
            depth -= 1
        if not update.atomic or axes.isdisjoint(threads.marked(below(path[:depth], update.cells[0].buffer))):
            yield Gather(update, axes, (*path, block)[depth], path[:depth])


def gather_reductions(body: Body, threads: Threads) -> Body:
    while gather := next((each for block, path in leaves(body) for each in gathers(block, path, threads)), None):
        body = _replaced(body, gather.around, _gathered(gather, threads))
    return body


def _replaced(body: Body, old: Stmt, new: Stmt) -> Body:
    return rewrite_statements(body, lambda stmt: new if stmt is old else stmt)


def _private(like: Sequence[Expr], name: str, threads: Threads) -> tuple[Load, ...]:
    buffers = [Buffer(name, value.dtype, (), "local") for value in like]
    threads.copies.update(dict.fromkeys(buffers, threads.axes))
    return tuple(Load(buffer, ()) for buffer in buffers)


def _allocating(cells: Sequence[Load], *body: Stmt) -> Stmt:
    return allocating((cell.buffer for cell in cells), *body)[0]


def _assigned(cells: Sequence[Load], values: Sequence[Expr]) -> list[Stmt]:
    return [Store(cell.buffer, cell.indices, value) for cell, value in zip(cells, values, strict=True)]


def _differs(value: Expr, other: Expr) -> Expr:
    if not value.dtype.is_float:
        return Compare("ne", value, other)
    return Compare("ne", *(Call("reinterpret", (side,), DTYPES[f"uint{side.dtype.bits}"]) for side in (value, other)))


def _gathered(gather: Gather, threads: Threads) -> Stmt:
    update = gather.update
    parts = _private(update.values, f"{update.cells[0].buffer.name}_part", threads)
    identity = REDUCERS[update.reducer].identity([part.dtype for part in parts])
    work = _replaced((gather.around,), update, Reduce(update.reducer, parts, update.values))
    # A total that is still the identity changes nothing, and may be from threads whose cell is not even in range.
    changes = any_of(map(_differs, parts, identity))
    repeating = gather.axes & threads.marked(below(gather.path, update.cells[0].buffer))
    finish = leaf(If(changes, (replace(update, values=parts),)), guard=threads.first(repeating))
    finish = replace(finish, name=_TOTAL)
    crossed = {loop.thread_axis for _, path in leaves((gather.around,)) for loop in loops_in(path)}
    apart = frozenset(axis for axis in threads.axes & crossed if threads.id(axis) in variables(*update.cells))
    combine = _all_reduce(update.reducer, parts, gather.axes, threads)
    return _allocating(parts, leaf(*_assigned(parts, identity)), *work, *combine, *threads.mark(apart, (finish,)))


def _all_reduce(reducer: str, parts: tuple[Load, ...], axes: frozenset[str], threads: Threads) -> Body:
    """Afterwards every thread has the total of those along `axes`."""
    others = _private(parts, "neighbour", threads)
    shuffles: list[Stmt] = []
    widths, stride = {}, 1  # along each axis, how many threads the shuffles join
    for axis in THREAD_AXES:
        width = 1
        while axis in axes and WARP % (2 * width * stride) == 0 and threads.extent(axis) % (2 * width) == 0:
            distance = Const(width * stride)
            shuffles += [
                Effect("shuffle", (other,), (part, distance)) for other, part in zip(others, parts, strict=True)
            ]
            shuffles.append(leaf(Reduce(reducer, parts, others)))
            width *= 2
        widths[axis], stride = width, stride * threads.extent(axis)
    within_warps = (_allocating(others, *shuffles),) if shuffles else ()
    groups = prod(threads.extent(axis) // widths[axis] for axis in axes)
    return within_warps if groups == 1 else (*within_warps, _exchange(reducer, parts, axes, widths, groups, threads))


def _exchange(
    reducer: str, parts: tuple[Load, ...], axes: frozenset[str], widths: dict[str, int], groups: int, threads: Threads
) -> Stmt:
    own, firsts = Poly.of(0), []
    for axis in sorted(axes, reverse=True):
        position = to_poly(threads.id(axis))
        own = own * (threads.extent(axis) // widths[axis]) + position // widths[axis]
        firsts.append(Compare("eq", to_expr(position % widths[axis]), ZERO))
    places = threads.places(threads.axes - axes)
    shape = (*(extent for _, extent in places), Const(groups))
    buffers = [Buffer(f"{part.buffer.name}s", part.dtype, shape, "shared") for part in parts]
    threads.copies.update(dict.fromkeys(buffers, threads.axes - axes))

    def cells(group: Expr) -> tuple[Load, ...]:
        return tuple(Load(buffer, (*(var for var, _ in places), group)) for buffer in buffers)

    group = Var("group")
    kind = LoopKind.UNROLLED if groups <= _MOST_UNROLLED_GROUPS else LoopKind.SERIAL
    publish = threads.mark(axes, (leaf(*_assigned(cells(to_expr(own)), parts), guard=firsts),))
    collect = leaf(
        *_assigned(parts, cells(ZERO)),
        For(group, Const(1), Const(groups), (Reduce(reducer, parts, cells(group)),), kind),
    )
    return _allocating(cells(ZERO), *publish, collect)
