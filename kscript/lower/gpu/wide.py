"""A vectorized loop becomes scalar code between copies of up to 128 bits, from and to a thread's registers."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from kscript.arith.convert import is_pure, to_condition, to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import simplify as simplify_poly
from kscript.errors import Span
from kscript.ir.build import ZERO, all_of, conjuncts, negate
from kscript.ir.launches import WIDEST_ACCESS
from kscript.ir.nodes import (
    Body,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Load,
    LoopKind,
    Reduce,
    Select,
    Stmt,
    Store,
    Var,
)
from kscript.ir.traverse import (
    all_expressions,
    bottom_up,
    expressions,
    find,
    operands,
    reads_memory,
    rewrite_accesses,
    rewrite_expressions,
    statements,
    variables,
    written_buffers,
)
from kscript.lower.flatten import offset_of
from kscript.lower.gpu.asynchronous import asynchronous_copy
from kscript.lower.gpu.leaves import allocating, is_counted
from kscript.lower.queries import extent_of, uses
from kscript.lower.scopes import Scope, rewrite_loops
from kscript.lower.simplify import simplify
from kscript.target import Target

_MOST_LANES = 64

_Conditions = tuple[Expr, ...] | None  # those under which all lanes do something; None where the lanes may differ


@dataclass(slots=True)
class _Run:
    """Adjacent cells, one for each lane."""

    buffer: Buffer
    start: Poly
    span: Span | None
    reads: list[_Conditions] = field(default_factory=list)
    writes: list[_Conditions] = field(default_factory=list)

    @property
    def can_be_staged(self) -> bool:
        if self.writes:
            return () in self.writes and (not self.reads or () in self.reads)
        return () in self.reads or (len(set(self.reads)) == 1 and self.reads[0] is not None)


def widen_accesses(body: Body, scope: Scope, unaligned: set[Buffer], target: Target) -> Body:
    """`body` is flat. `unaligned` are the buffers that may start anywhere."""

    def rule(loop: For, around: Scope) -> Stmt | Body:
        if loop.kind is not LoopKind.VECTORIZED:
            return loop
        if not is_counted(loop) or (extent_of(loop) or 0) > _MOST_LANES:
            return replace(loop, kind=LoopKind.SERIAL)
        scalar = replace(loop, kind=LoopKind.UNROLLED)
        if not all(isinstance(stmt, (Store, Reduce, If)) for stmt in statements(loop.body)):
            return scalar
        return _Widener(scalar, around, unaligned, target).widened()

    return rewrite_loops(body, scope, rule)


class _Widener:
    def __init__(self, loop: For, scope: Scope, unaligned: set[Buffer], target: Target) -> None:
        self._loop = loop
        self._lanes = extent_of(loop) or 0
        self._scope = scope
        self._unaligned = unaligned
        self._target = target
        self._needs: dict[Poly, None] = {}  # facts that the wide code needs, and the scalar code serves without

    def widened(self) -> Body:
        loop = self._loop
        body = rewrite_expressions(loop.body, bottom_up(self._same_in_all_lanes))
        uniform: list[Expr] = []
        while (
            len(body) == 1 and isinstance(body[0], If) and not body[0].otherwise and self._is_uniform(body[0].condition)
        ):
            uniform, body = [*uniform, body[0].condition], body[0].then
        in_registers = any(use.cell.buffer.scope == "local" and loop.var in use.variables for use in uses(body))
        scalar = replace(loop, body=body, kind=loop.kind if in_registers else LoopKind.SERIAL)
        self._scope = self._scope.assuming(all_of(uniform))
        wide = self._staged(simplify(body, self._in_whole_vectors(body)))
        if wide is None:
            wide = (replace(loop, body=body),)
        elif self._needs:
            wide = (If(all_of(map(to_condition, self._needs)), wide, (scalar,)),)
        return (If(all_of(uniform), wide),) if uniform else wide

    # Conditions

    def _is_uniform(self, condition: Expr) -> bool:
        return is_pure(condition) and self._loop.var not in variables(condition)

    def _same_in_all_lanes(self, expr: Expr) -> Expr:
        """`4 * i + lane < 4 * n` is `i < n`."""
        match self._scope.facts(expr):
            case [fact] if self._loop.var in fact.variables:
                coarse = simplify_poly(fact // self._lanes, self._scope.inside(self._loop).context)
                return expr if self._loop.var in coarse.variables else to_condition(coarse)
        return expr

    def _in_whole_vectors(self, body: Body) -> Scope:
        """Require the conditions that cut a vector short to hold in every lane."""
        var, scope = self._loop.var, self._scope.inside(self._loop)
        conditions = [stmt.condition for stmt in find(If, body)]
        conditions += [expr.condition for expr in all_expressions(body) if isinstance(expr, Select)]
        found = [scope.facts(term) or [] for condition in conditions for term in conjuncts(condition)]
        for fact in (facts[0] for facts in found if len(facts) == 1):
            if (form := fact.linear_in(var)) and (scale := form[0].constant):
                worst = to_poly(self._loop.stop) - 1 if scale < 0 else to_poly(self._loop.start)
                self._needs[fact.substitute({var: worst})] = None
                scope = scope.given([fact])
        return scope

    # Accesses

    def _width(self, buffer: Buffer) -> int:
        return min(self._lanes & -self._lanes, WIDEST_ACCESS // buffer.dtype.bytes)

    def _start(self, cell: Load) -> Poly | None:
        """Where the lanes' cells start, if they are adjacent and may be aligned."""
        if cell.buffer.scope == "local" or cell.buffer in self._unaligned or self._width(cell.buffer) < 2:
            return None
        scope = self._scope.inside(self._loop)
        form = is_pure(*cell.indices) and simplify_poly(offset_of(cell, scope), scope.context).linear_in(self._loop.var)
        if not form or form[0] != 1:
            return None
        start = form[1] + to_poly(self._loop.start)
        return None if start.offset % self._width(cell.buffer) else start

    def _reads(self, expr: Expr, when: _Conditions) -> Iterator[tuple[Load, _Conditions]]:
        if isinstance(expr, Load):
            yield expr, when
        if not isinstance(expr, Select):
            for operand in operands(expr):
                yield from self._reads(operand, when)
            return
        yield from self._reads(expr.condition, when)
        is_uniform = when is not None and self._is_uniform(expr.condition)
        for side, condition in ((expr.then, expr.condition), (expr.otherwise, negate(expr.condition))):
            if reads_memory(side):
                yield from self._reads(side, (*(when or ()), condition) if is_uniform else None)

    def _accesses(self, body: Body, when: _Conditions) -> Iterator[tuple[Load, bool, _Conditions]]:
        """In order, each cell, whether it is written, and when."""
        for stmt in body:
            yield from ((cell, False, read) for expr in expressions(stmt) for cell, read in self._reads(expr, when))
            if isinstance(stmt, Store):
                yield Load(stmt.buffer, stmt.indices, stmt.span), True, when
            elif isinstance(stmt, Reduce):
                yield from ((cell, True, None if stmt.atomic else when) for cell in stmt.cells)
            elif isinstance(stmt, If):
                yield from self._accesses((*stmt.then, *stmt.otherwise), None)

    def _runs(self, body: Body) -> dict[tuple[Buffer, Poly | None], _Run]:
        """Those that can go through registers. In a buffer that is written, it must be the only one."""
        runs: dict[tuple[Buffer, Poly | None], _Run] = {}
        for cell, is_written, when in self._accesses(body, ()):
            start = self._start(cell)
            run = runs.setdefault((cell.buffer, start), _Run(cell.buffer, start or Poly.of(0), cell.span))
            if is_written or () not in run.writes:
                (run.writes if is_written else run.reads).append(when)
        written, counts = written_buffers(body), Counter(buffer for buffer, _ in runs)
        return {
            (buffer, start): run
            for (buffer, start), run in runs.items()
            if start is not None and run.can_be_staged and (buffer not in written or counts[buffer] == 1)
        }

    def _staged(self, body: Body) -> Body | None:
        runs = self._runs(body)
        for run in runs.values():
            if (excess := simplify_poly(run.start % self._width(run.buffer), self._scope.context)) != 0:
                self._needs[-excess] = None
        if not runs:
            return None
        if len(runs) == 2 and len(body) == 1 and (copies := self._asynchronous(body[0], *runs.values())):
            return copies
        held = {
            key: Buffer(f"{run.buffer.name}_lanes", run.buffer.dtype, (Const(self._lanes),), "local")
            for key, run in runs.items()
        }
        lane = to_expr(Poly.of(self._loop.var) - to_poly(self._loop.start))

        def redirect(cell: Load) -> Load:
            key = cell.buffer, self._start(cell)
            return Load(held[key], (lane,), cell.span) if key in held else cell

        staged: list[Stmt] = [replace(self._loop, body=rewrite_accesses(body, redirect))]
        for key, run in runs.items():
            if run.reads:
                when, loads = () if () in run.reads else run.reads[0], self._copies(run, held[key], loading=True)
                staged[:0] = (If(all_of(when), loads),) if when else loads
            if run.writes:
                staged += self._copies(run, held[key], loading=False)
        return allocating(held.values(), *staged)

    def _copies(self, run: _Run, held: Buffer, loading: bool) -> Body:
        width, lane, loops = self._width(run.buffer), Var("lane"), []
        for first in range(0, self._lanes, width):
            position = Poly.of(lane) + first
            cells = Load(held, (to_expr(position),)), Load(run.buffer, (to_expr(run.start + position),), run.span)
            to, source = cells if loading else cells[::-1]
            loops.append(
                For(lane, ZERO, Const(width), (Store(to.buffer, to.indices, source, run.span),), LoopKind.VECTORIZED)
            )
        return tuple(loops)

    def _asynchronous(self, stmt: Stmt, source: _Run, to: _Run) -> Body:
        width, copies = self._width(to.buffer), []
        for first in range(0, self._lanes, width):
            cells = (Load(run.buffer, (to_expr(run.start + first),), run.span) for run in (to, source))
            copies.append(asynchronous_copy(stmt, self._target, (*cells,), width))
        return tuple(filter(None, copies))
