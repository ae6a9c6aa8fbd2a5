"""Software pipelines: a loop fetches the shared tiles of later iterations while it computes on those of this one."""

from dataclasses import replace

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.errors import ScheduleError
from kscript.ir.build import TRUE, ZERO
from kscript.ir.nodes import (
    Allocate,
    Body,
    Buffer,
    Compare,
    Const,
    Effect,
    For,
    Load,
    LoopKind,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import rewrite_statements, substitute, written_buffers
from kscript.lower.gpu.barriers import BARRIER
from kscript.lower.gpu.leaves import guarded, with_leading_axes
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import allocated, uses
from kscript.target import Target

_FIRST_WITH_COPIES = 80  # the compute capability that brought cp.async


def pipeline_loops(body: Body, threads: Threads, target: Target) -> Body:
    def rule(stmt: Stmt) -> Stmt | Body:
        return _pipelined(stmt, threads, target) if isinstance(stmt, For) and stmt.stages > 1 else stmt

    return rewrite_statements(body, rule)


def _unwrapped(body: Body) -> tuple[list[Buffer], list[Stmt]]:
    buffers, statements = [], []
    for stmt in body:
        if isinstance(stmt, Allocate):
            inner = _unwrapped(stmt.body)
            buffers += [stmt.buffer, *inner[0]]
            statements += inner[1]
        else:
            statements.append(stmt)
    return buffers, statements


def _fills(loop: For, buffers: list[Buffer], statements: list[Stmt]) -> dict[Buffer, Stmt]:
    """For each shared tile, the one statement that writes it, if that needs nothing else from the loop."""
    changing, fills = set(written_buffers(loop.body)), {}
    for tile in (buffer for buffer in buffers if buffer.scope == "shared"):
        writers = [stmt for stmt in statements if tile in written_buffers([stmt])]
        accesses = [use for use in uses(writers) if use.cell.buffer in changing - allocated(tuple(writers))]
        if len(writers) == 1 and all(
            use.cell.buffer is tile and isinstance(use.stmt, Store) and use.writes for use in accesses
        ):
            fills[tile] = writers[0]
    if not fills:
        hint = f'Use cache_read(..., "shared") and compute_at(..., {loop.name!r}) first.'
        raise ScheduleError(
            f"loop {loop.name} is pipelined, but fills no shared tile that could be fetched ahead", hint=hint
        )
    return fills


def _pipelined(loop: For, threads: Threads, target: Target) -> Body:
    buffers, statements = _unwrapped(loop.body)
    fills, slot, stages = _fills(loop, buffers, statements), Var("slot"), loop.stages
    parts = [tuple(stmt for stmt in statements if (stmt in fills.values()) == is_fill) for is_fill in (True, False)]
    whole: Body = tuple(For(slot, ZERO, ZERO, part) for part in parts)
    for position, tile in enumerate(buffers):
        if tile in fills:
            buffers[position], whole = with_leading_axes(whole, tile, [(slot, Const(stages))])
            threads.copies[buffers[position]] = threads.copies[tile]
            threads.synchronised.add(buffers[position])
    fetch, compute = (part.body for part in whole if isinstance(part, For))
    fetch = rewrite_statements(
        fetch,
        lambda stmt: replace(stmt, streaming=True) if isinstance(stmt, Store) and stmt.buffer in buffers else stmt,
    )
    has_copies = target.capability >= _FIRST_WITH_COPIES
    start, done, ahead = to_poly(loop.start), Poly.of(loop.var) - to_poly(loop.start), Var(f"{loop.name}_ahead")

    def fetching(count: Poly) -> Body:
        values = {loop.var: to_expr(start + count), slot: to_expr(count % stages)}
        copies = guarded(substitute(fetch, values), [Compare("lt", values[loop.var], loop.stop)])
        return (*copies, *[Effect("commit_copies")] * has_copies)

    # The barrier says both that this iteration's tiles have arrived and that the last one's are free.
    arrival = (*[Effect("wait_copies", (), (Const(stages - 2),))] * has_copies, BARRIER)
    steady = (*arrival, *fetching(done + (stages - 1)), *substitute(compute, {slot: to_expr(done % stages)}))
    prologue = For(ahead, ZERO, Const(stages - 1), fetching(Poly.of(ahead)), LoopKind.SERIAL)
    body: Body = (prologue, replace(loop, body=steady, stages=1), BARRIER)
    for buffer in reversed(buffers):
        body = (Allocate(buffer, body),)
    return body


def asynchronous_copy(stmt: Stmt, target: Target, cells: tuple[Load, ...] = (), count: int = 1) -> Effect | None:
    """A pipeline's store as a copy that bypasses the registers, if it is one. `cells` start `count` adjacent ones."""
    if not isinstance(stmt, Store) or not stmt.streaming or target.capability < _FIRST_WITH_COPIES:
        return None
    match stmt.value:
        case Select(is_read, Load() as source, Const(zero)) if repr(zero) in ("0", "0.0") and is_pure(is_read):
            pass
        case Load() as source:
            is_read = TRUE
        case _:
            return None
    size = count * source.dtype.bytes
    if source.buffer.scope != "global" or not is_pure(*source.indices) or size < 4 or source.dtype.kind == "bool":
        return None
    return Effect("copy_async", cells or (Load(stmt.buffer, stmt.indices, stmt.span), source), (Const(size), is_read))
