"""Where each temporary of a launch lives, and which thread runs a leaf that is outside the loops over threads."""

from dataclasses import replace
from math import prod

from kscript.arith.convert import to_expr, to_poly
from kscript.errors import KernelError, ScheduleError
from kscript.ir.build import ZERO
from kscript.ir.launches import BLOCK_AXES, host_can_evaluate
from kscript.ir.nodes import Allocate, Binary, Block, Body, Buffer, Expr, For, Reduce, Stmt
from kscript.ir.traverse import map_bodies, replace_buffers, rewrite_statements
from kscript.lower.gpu.leaves import (
    Path,
    below,
    leaves,
    map_allocations,
    map_leaves,
    outputs,
    scope_at,
    with_leading_axes,
)
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import constant_bytes
from kscript.lower.scopes import Scope

_LARGEST_PRIVATE = 16 << 10  # bytes for each thread
_LARGEST_REPEATED = 128  # bytes that every thread keeps rather than wait for another to write
_SPARE_SHARED = 32 << 10  # bytes in all, for temporaries that the schedule did not ask to be shared


def place_temporaries(body: Body, threads: Threads) -> Body:
    """Afterwards "local" is a thread's own, and what fits neither there nor in "shared" is the host's scratch."""
    repeated, room = _repeated(body, threads), _SPARE_SHARED

    def place(allocation: Allocate, path: Path) -> Stmt | Body:
        nonlocal room
        buffer, own = allocation.buffer, threads.marked(path)
        size = constant_bytes(buffer)
        if buffer.scope == "shared" and size is None:
            hint = "Use compute_at to compute it under a loop that needs a tile of constant size."
            raise ScheduleError(f"the shared buffer {buffer.name} needs a size that is a constant", hint=hint)
        if buffer in threads.copies:
            return allocation
        if buffer in repeated:
            return _moved(allocation, "local", threads.axes, threads)
        if size is not None and own != threads.axes and (size := size * prod(map(threads.extent, own))) <= room:
            room -= size
            return _moved(
                Allocate(*with_leading_axes(allocation.body, buffer, threads.places(own))), "shared", own, threads
            )
        return _in_scratch(allocation, own, scope_at(path, threads.scope), threads)

    def place_inside(body: Body, scope: Scope) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            within = scope.inside(stmt) if isinstance(stmt, For) else scope
            stmt = map_bodies(stmt, lambda inner, within=within: place_inside(inner, within))  # type: ignore[misc]
            if not isinstance(stmt, Allocate):
                result.append(stmt)
            elif (size := constant_bytes(stmt.buffer)) is not None and size <= _LARGEST_PRIVATE:
                result.append(_moved(stmt, "local", threads.axes, threads))
            else:
                result += _in_scratch(stmt, threads.axes, scope, threads)
        return tuple(result)

    body = map_allocations(body, place)
    body = map_leaves(body, lambda block, path: _with_one_writer(block, path, threads))
    return map_leaves(
        body, lambda block, path: replace(block, body=place_inside(block.body, scope_at(path, threads.scope)))
    )


def _repeated(body: Body, threads: Threads) -> set[Buffer]:
    """The buffers that can be private, because a thread writes for itself whatever it reads of them."""
    places = list(leaves(body))
    found = set()
    for _, path in places:
        for depth, each in enumerate(path):
            if isinstance(each, Allocate) and each.buffer.scope != "shared":
                limit = _LARGEST_PRIVATE if threads.marked(path[:depth]) == threads.axes else _LARGEST_REPEATED
                if (size := constant_bytes(each.buffer)) is not None and size <= limit:
                    found.add(each.buffer)
    while True:
        unfit: set[Buffer] = set()
        for block, path in places:
            written = outputs(block)
            runs_everywhere = all(each in found or threads.copies.get(each) == threads.axes for each in written)
            for buffer in found.intersection(written) - threads.copies.keys():
                inside = below(path, buffer)
                missing = threads.axes - threads.marked(path[: len(path) - len(inside)])
                if missing and (threads.marked(inside) & missing or not runs_everywhere):
                    unfit.add(buffer)
        if not unfit:
            return found
        found -= unfit


def _moved(allocation: Allocate, scope: str, copies: frozenset[str], threads: Threads) -> Allocate:
    buffer = replace(allocation.buffer, scope="local" if scope == "local" else "shared")
    threads.copies[buffer] = copies

    def without_atomics(stmt: Stmt) -> Stmt:
        is_private = isinstance(stmt, Reduce) and stmt.atomic and stmt.cells[0].buffer is buffer and scope == "local"
        return replace(stmt, atomic=False) if isinstance(stmt, Reduce) and is_private else stmt

    return Allocate(
        buffer, rewrite_statements(replace_buffers(allocation.body, {allocation.buffer: buffer}), without_atomics)
    )


def _in_scratch(allocation: Allocate, copies: frozenset[str], scope: Scope, threads: Threads) -> Body:
    """Global memory, with room for the largest that the buffer gets in each block or thread."""
    buffer = allocation.buffer
    moving = [loop.var for loop in scope.loops[len(threads.scope.loops) - len(threads.loops) - len(threads.outer) :]]
    shape: list[Expr] = []
    for extent in buffer.shape:
        widest = scope.context.upper(to_poly(extent), moving)
        known = {loop.var for loop in scope.loops}
        if (
            widest is None
            or not host_can_evaluate(to_expr(widest))
            or any(var.role == "index" and var not in known for var in widest.variables)
        ):
            hint = "Give it a size that the arguments' shapes bound."
            raise KernelError(f"on a GPU the size of the temporary {buffer.name} cannot depend on data", hint=hint)
        shape.append(to_expr(widest) if widest.constant else Binary("max", to_expr(widest), ZERO))
    sized = replace(buffer, shape=tuple(shape), scope="global")
    places: list[tuple[Expr, Expr]] = [(loop.var, loop.stop) for loop in threads.outer]
    places += threads.places(frozenset(BLOCK_AXES) & threads.loops.keys()) + threads.places(copies)
    scratch, body = with_leading_axes(replace_buffers(allocation.body, {buffer: sized}), sized, places)
    threads.copies[scratch] = copies
    threads.scratch.append(scratch)
    return body


def _with_one_writer(block: Block, path: Path, threads: Threads) -> Block:
    """Threads that would all make the same writes to memory that they share leave them to the first."""
    repeating = frozenset().union(*(threads.axes - threads.covered(path, buffer) for buffer in outputs(block)))
    return replace(block, guard=(*threads.first(repeating), *block.guard)) if repeating else block
