"""Cooperative fetches. As written each thread fills its own shared tile; equal tiles become one, filled together."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from kscript.arith.convert import to_condition, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO
from kscript.ir.launches import THREAD_AXES
from kscript.ir.nodes import Allocate, Block, Body, Buffer, Compare, Const, Expr, For, LoopKind, Stmt, Unravel, Var
from kscript.ir.traverse import find, substitute, variables, written_buffers
from kscript.lower.gpu.leaves import (
    Path,
    below,
    depends_on,
    guarded,
    leaves,
    loops_in,
    map_allocations,
    map_leaves,
    outputs,
    serial,
    with_leading_axes,
)
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import allocated, extent_of, uses
from kscript.lower.unblock import digits_of

_MOST_UNROLLED_STEPS = 16

Alike = dict[Buffer, frozenset[str]]


def share_tiles(body: Body, threads: Threads, ordered: Collection[Var]) -> Body:
    """The iterations of the loops in `ordered` depend on each other."""
    alike = _alike_axes(body, threads)

    def for_first_thread(block: Block, _: Path) -> Block:
        ids = [threads.id(axis) for axis in _common(block, alike)]
        return (
            replace(block, guard=tuple(_weakest(term, ids, threads) or term for term in block.guard)) if ids else block
        )

    def give_copies(allocation: Allocate, path: Path) -> Allocate:
        if allocation.buffer not in alike or allocation.buffer in threads.copies:
            return allocation
        own = threads.marked(path) - alike[allocation.buffer]
        buffer, inner = with_leading_axes(allocation.body, allocation.buffer, threads.places(own))
        threads.copies[buffer] = own
        return Allocate(buffer, inner)

    return map_allocations(_divided(map_leaves(body, for_first_thread), threads, alike, ordered, ()), give_copies)


def _common(block: Block, alike: Alike) -> frozenset[str]:
    """The axes along which all threads would do the same in this leaf."""
    written = outputs(block)
    return alike.get(written[0], frozenset()) if len(written) == 1 else frozenset()


def _weakest(condition: Expr, ids: Collection[Var], threads: Threads) -> Expr | None:
    """The condition in the first thread, if it holds there whenever it does in any."""
    if variables(condition).isdisjoint(ids):
        return condition
    match threads.scope.facts(condition):
        case [fact] if all((form := fact.linear_in(var)) and threads.scope.proves(-form[0]) for var in ids):
            return to_condition(fact.substitute(dict.fromkeys(ids, Poly.of(0))))
    return None


def _alike_axes(body: Body, threads: Threads) -> Alike:
    """For each shared buffer, the axes along which the threads' own copies would hold the same."""
    places = list(leaves(body))
    alike = {
        each.buffer: threads.marked(path[:depth])
        for _, path in places
        for depth, each in enumerate(path)
        if isinstance(each, Allocate) and each.buffer.scope == "shared"
    }

    def is_alike(block: Block, path: Path, buffer: Buffer, axis: str) -> bool:
        marker = next(loop for loop in loops_in(path) if loop.var is threads.id(axis))
        changing = set(written_buffers(marker.body)) - allocated(block.body)
        sources = {use.cell.buffer for use in uses(block.body)} & changing
        return (
            outputs(block) == [buffer]
            and marker.var not in depends_on(block, below(path, buffer))
            and all(_weakest(term, [marker.var], threads) for term in block.guard)
            and all(axis in alike.get(source, ()) for source in sources)
        )

    writers = [(block, path, buffer) for block, path in places for buffer in outputs(block) if buffer in alike]
    while True:
        before = alike.copy()
        for block, path, buffer in writers:
            alike[buffer] = frozenset(axis for axis in alike[buffer] if is_alike(block, path, buffer, axis))
        if alike == before:
            return alike


def _divided(body: Body, threads: Threads, alike: Alike, ordered: Collection[Var], path: Path) -> Body:
    result: list[Stmt] = []
    for stmt in body:
        if not isinstance(stmt, (For, Allocate)):
            result.append(stmt)
            continue
        if isinstance(stmt, For):
            idle = _idle_axes(stmt, threads, alike, path)
            if stmt.thread_axis in THREAD_AXES and not threads.is_marker(stmt):
                if stmt.thread_axis in idle:
                    stmt = replace(threads.loops[stmt.thread_axis], body=threads.take_over(stmt))
                else:
                    stmt = serial(stmt)
            elif idle and (nest := _plain_nest(stmt, ordered)):
                result += _spread(nest, idle, threads)
                continue
        result.append(replace(stmt, body=_divided(stmt.body, threads, alike, ordered, (*path, stmt))))
    return tuple(result)


def _idle_axes(loop: For, threads: Threads, alike: Alike, path: Path) -> frozenset[str]:
    """The axes along which threads would repeat each other's work in all of `loop`."""
    idle, outside = threads.axes, {each.buffer for each in path if isinstance(each, Allocate)}
    for block, inner in leaves(loop.body):
        match outputs(block):
            case [buffer] if buffer in alike and buffer in outside:
                unbound = threads.axes - threads.marked((*path, *inner))
                idle &= (alike[buffer] | unbound) - threads.marked(below(path, buffer))
            case _:
                return frozenset()
    return idle


def _plain_nest(outer: For, ordered: Collection[Var]) -> list[For]:
    """The loops of a perfect nest around one leaf but for a vector loop, if their iterations can go to any thread."""
    loops = find(For, (outer,))[: len(next(leaves((outer,)))[1])]
    nest = loops[:-1] if loops[-1].kind is LoopKind.VECTORIZED else loops
    is_perfect = all(len(loop.body) == 1 and not isinstance(loop.body[0], Allocate) for loop in loops)
    is_free = all(loop.kind is not LoopKind.THREAD and loop.var not in ordered and extent_of(loop) for loop in nest)
    is_box = variables(*(loop.start for loop in nest)).isdisjoint(loop.var for loop in nest)
    return nest if is_perfect and is_free and is_box else []


def _spread(nest: list[For], axes: frozenset[str], threads: Threads) -> Body:
    """Neighbouring threads take neighbouring iterations."""
    extents = [extent_of(loop) or 0 for loop in nest]
    step = Var(f"{nest[0].name}_step")
    position, count = Poly.of(step), 1
    for var, extent in threads.places(axes):
        position, count = position * to_poly(extent) + to_poly(var), count * (to_poly(extent).constant or 1)
    digits = digits_of(Unravel(to_expr(position), tuple(loop.var for loop in nest), tuple(map(Const, extents)), ()))
    values = {loop.var: to_expr(to_poly(digits[loop.var]) + to_poly(loop.start)) for loop in nest}
    body = guarded(substitute(nest[-1].body, values), [Compare("lt", to_expr(position), Const(prod(extents)))])
    steps = -(-prod(extents) // count)
    kind = LoopKind.UNROLLED if steps <= _MOST_UNROLLED_STEPS else LoopKind.SERIAL
    return threads.mark(axes, (For(step, ZERO, Const(steps), body, kind),))
