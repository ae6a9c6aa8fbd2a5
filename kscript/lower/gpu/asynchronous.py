"""Software pipelines: a loop fetches the shared tiles of later iterations while it computes on those of this one."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.arith.convert import is_pure, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.errors import ScheduleError
from kscript.ir.build import ONE, TRUE, ZERO
from kscript.ir.nodes import (
    Allocate,
    Block,
    Body,
    Buffer,
    Compare,
    Const,
    Effect,
    For,
    Load,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import find, rewrite_statements, substitute, written_buffers
from kscript.lower.gpu.barriers import BARRIER
from kscript.lower.gpu.leaves import allocating, guarded, leaf, leaves, with_leading_axes
from kscript.lower.gpu.threads import Threads
from kscript.lower.queries import allocated, uses
from kscript.target import Target

_FIRST_WITH_COPIES = 80  # the compute capability that brought cp.async


def pipeline_loops(body: Body, threads: Threads, target: Target) -> Body:
    def rule(stmt: Stmt) -> Stmt | Body:
        return _pipelined(stmt, threads, target) if isinstance(stmt, For) and stmt.stages > 1 else stmt

    return rewrite_statements(body, rule)


def unwrapped(body: Body) -> tuple[list[Buffer], list[Stmt]]:
    buffers, statements = [], []
    for stmt in body:
        if isinstance(stmt, Allocate):
            inner = unwrapped(stmt.body)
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


class Stages:
    """The frame of a pipeline. Iteration number `done` uses copy `slot` of each tile."""

    def __init__(self, loop: For, compute: Body) -> None:
        self.slot = Var("slot")
        self.done = Poly.of(loop.var) - to_poly(loop.start)
        self._loop, self._compute = loop, compute
        waits = [effect for effect in find(Effect, compute) if effect.name == "wait_products"]
        # A lone wgmma can run on into the next iteration, for which it keeps one more copy of its tiles.
        self._late = waits if loop.stages > 2 and len(list(leaves(compute))) == 1 else []
        self.lead = loop.stages - 1 - len(self._late)

    def run(
        self,
        tiles: Sequence[Buffer],
        fetch: Body,
        commit: Body,
        before_fetch: Body,
        before_compute: Body,
        threads: Threads,
    ) -> Body:
        loop, slot = self._loop, self.slot
        compute = rewrite_statements(
            self._compute,
            lambda stmt: replace(stmt, values=(ONE,)) if stmt in self._late and isinstance(stmt, Effect) else stmt,
        )
        compute, staged = (*before_compute, *compute), []
        for tile in tiles:
            copies, (marker, *rest) = with_leading_axes((leaf(*fetch), *compute), tile, [(slot, Const(loop.stages))])
            assert isinstance(marker, Block)
            fetch, compute = marker.body, tuple(rest)
            threads.copies[copies] = threads.copies.get(tile, frozenset())
            threads.synchronised.add(copies)
            staged.append(copies)

        def fetching(count: Poly) -> Body:
            values = {loop.var: to_expr(to_poly(loop.start) + count), slot: to_expr(count % loop.stages)}
            return *guarded(substitute(fetch, values), [Compare("lt", values[loop.var], loop.stop)]), *commit

        ahead = Var(f"{loop.name}_ahead")
        steady = (
            *before_fetch,
            *fetching(self.done + self.lead),
            *substitute(compute, {slot: to_expr(self.done % loop.stages)}),
        )
        prologue = For(ahead, ZERO, Const(self.lead), fetching(Poly.of(ahead)))
        return allocating(staged, prologue, replace(loop, body=steady, stages=1), *self._late, BARRIER)


def _pipelined(loop: For, threads: Threads, target: Target) -> Body:
    buffers, statements = unwrapped(loop.body)
    fills = _fills(loop, buffers, statements)

    def mark(stmt: Stmt) -> Stmt:
        return replace(stmt, streaming=True) if isinstance(stmt, Store) and stmt.buffer in fills else stmt

    fetch = rewrite_statements(tuple(stmt for stmt in statements if stmt in fills.values()), mark)
    stages = Stages(loop, tuple(stmt for stmt in statements if stmt not in fills.values()))
    commit, wait = (Effect("commit_copies"),), (Effect("wait_copies", (), (Const(stages.lead - 1),)),)
    has_copies = target.capability >= _FIRST_WITH_COPIES
    # The barrier says both that this iteration's tiles have arrived and that those to be filled next are free.
    body = stages.run(list(fills), fetch, commit * has_copies, (*wait * has_copies, BARRIER), (), threads)
    return allocating((buffer for buffer in buffers if buffer not in fills), *body)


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
