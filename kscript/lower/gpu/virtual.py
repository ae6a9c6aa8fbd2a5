"""Virtual threads: a loop bound to `vthread` moves inwards to each leaf, so that its iterations interleave."""

from dataclasses import replace

from kscript.errors import ScheduleError
from kscript.ir.build import is_const
from kscript.ir.launches import VIRTUAL_AXES
from kscript.ir.nodes import Allocate, Binary, Block, Body, Buffer, Const, For, LoopKind, Stmt
from kscript.ir.traverse import rewrite_statements, variables
from kscript.lower.gpu.leaves import depends_on, leaves, map_allocations, outputs, with_leading_axes
from kscript.lower.queries import allocated, extent_of, uses

_MOST_UNROLLED = 8


def interleave_virtual_threads(body: Body) -> Body:
    return rewrite_statements(
        body, lambda stmt: _sunk(stmt) if isinstance(stmt, For) and stmt.thread_axis in VIRTUAL_AXES else stmt
    )


def _varying(loop: For) -> tuple[set[Block], set[Buffer]]:
    """The leaves that must run in every iteration, and the buffers from inside the loop that they write."""
    inside = allocated(loop.body)
    blocks: set[Block] = set()
    buffers: set[Buffer] = set()
    while True:
        found = {
            block
            for block, path in leaves(loop.body)
            if loop.var in depends_on(block, path) | variables(*block.guard)
            or not inside.issuperset(outputs(block))
            or any(use.cell.buffer in buffers for use in uses(block.body))
        }
        if found == blocks:
            return blocks, buffers
        blocks, buffers = found, {buffer for block in found for buffer in outputs(block)} & inside


def _sunk(loop: For) -> Body:
    if (extent := extent_of(loop)) is None:
        raise ScheduleError(
            f"loop {loop.name} is bound to {loop.thread_axis}, but its extent is not a constant", loop.span
        )
    blocks, buffers = _varying(loop)
    kind = LoopKind.UNROLLED if extent <= _MOST_UNROLLED else LoopKind.SERIAL

    def sink(body: Body) -> Body:
        result: list[Stmt] = []
        for stmt in body:
            if isinstance(stmt, Allocate) or (isinstance(stmt, For) and not _stays_whole(stmt, loop)):
                stmt = replace(stmt, body=sink(stmt.body))
            elif any(block in blocks for block, _ in leaves((stmt,))):
                stmt = For(loop.var, loop.start, loop.stop, (stmt,), kind)
            result.append(stmt)
        return tuple(result)

    def expand(allocation: Allocate, _: object) -> Allocate:
        if allocation.buffer not in buffers:
            return allocation
        index = loop.var if is_const(loop.start, 0) else Binary("sub", loop.var, loop.start)
        return Allocate(*with_leading_axes(allocation.body, allocation.buffer, [(index, Const(extent))]))

    if any(loop.var in variables(*buffer.shape) for buffer in allocated(loop.body)):
        return (replace(loop, kind=LoopKind.SERIAL, thread_axis=""),)
    return map_allocations(sink(loop.body), expand) if extent > 0 else ()


def _stays_whole(inner: For, loop: For) -> bool:
    return inner.kind is LoopKind.VECTORIZED or loop.var in variables(inner.start, inner.stop)
