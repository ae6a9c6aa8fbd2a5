"""Puts every statement in a block. Loops over sizes stay outside; whatever depends on data goes inside.

A block that the source does not spell out has no axes yet, and its body mentions the loops. Its name is empty, or
`PLAIN` followed by the name of the `ks.block` that it came from, until `naming` runs.
"""

from dataclasses import replace

from kscript.analysis.sites import level_of, root_context
from kscript.arith.convert import is_pure, to_expr
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly, maximum
from kscript.arith.simplify import simplify
from kscript.ir.build import all_of, negate
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Block,
    Body,
    Buffer,
    Compare,
    Expr,
    For,
    Function,
    If,
    Jump,
    Load,
    Prefetch,
    Stmt,
    Unravel,
    Var,
)
from kscript.ir.traverse import (
    find,
    has_fixed_shape,
    jumps,
    map_bodies,
    rewrite_accesses,
    rewrite_statements,
    statements,
    substitute,
    written_buffers,
)

PLAIN = "\0"


def is_plain(block: Block) -> bool:
    return block.name.startswith(PLAIN)


def with_init_inline(block: Block) -> Body:
    """The block as ordinary statements over its loops, with the init run at the first step of the reduction."""
    first = all_of(Compare("eq", axis.var, axis.start) for axis in block.axes if axis.kind == "R")
    body = (If(first, block.init), *block.body) if block.init else block.body
    body = substitute(body, {axis.var: axis.binding for axis in block.axes})
    return (If(all_of(block.guard), body),) if block.guard else body


def unravelled(parts: tuple[Var, ...], index: Poly, extents: list[Poly]) -> tuple[dict[Var, Expr], Expr]:
    """The parts of a fused loop by division, and the condition that its index is in range."""
    values, rest, total = {}, index, Poly.of(1)
    for part, extent in reversed(list(zip(parts, extents, strict=True))):
        values[part] = to_expr(rest if part is parts[0] else rest % extent)
        rest, total = rest // extent, total * extent
    return values, Compare("lt", to_expr(index), to_expr(total))


def _without_continue(body: Body) -> Body:
    """Turn `if c: continue` into an if around the rest."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, Allocate) and position == len(body) - 1:
            return (*body[:position], Allocate(stmt.buffer, _without_continue(stmt.body)))
        if isinstance(stmt, If) and stmt.then and isinstance(last := stmt.then[-1], Jump) and last.kind == "continue":
            rest = _without_continue((*stmt.otherwise, *body[position + 1 :]))
            skipping = If(stmt.condition, stmt.then[:-1], rest) if stmt.then[:-1] else If(negate(stmt.condition), rest)
            return (*body[:position], skipping)
    return body


def _prepare(stmt: Stmt) -> Stmt:
    if isinstance(stmt, For) and jumps(stmt.body) and not jumps(body := _without_continue(stmt.body)):
        return replace(stmt, body=body)
    return stmt


def _opens(stmt: Stmt) -> bool:
    """Whether the statement leads to a loop or block that can be scheduled."""
    match stmt:
        case For():
            return is_pure(stmt.start, stmt.stop) and not jumps(stmt.body)
        case If():
            return is_pure(stmt.condition) and any(map(_opens, stmt.then + stmt.otherwise))
        case Allocate():
            return has_fixed_shape(stmt.buffer) and any(map(_opens, stmt.body))
    return isinstance(stmt, (Block, Unravel))


def _effects(body: Body, private: frozenset[Buffer]) -> int:
    """How many of the statements change something other than `private` buffers."""
    count = 0
    for stmt in body:
        if isinstance(stmt, Allocate):
            count += _effects(stmt.body, private | {stmt.buffer})
        else:
            inner = {allocation.buffer for allocation in find(Allocate, [stmt])}
            count += bool(set(written_buffers([stmt])) - private - inner)
    return count


def _dissolve(stmt: Stmt) -> Stmt | Body:
    """Inside a block there are no blocks."""
    if isinstance(stmt, Unravel):
        level = level_of(stmt, Context())
        assert level.index is not None
        values, inside = unravelled(stmt.parts, level.index, [stop for _, stop in level.ranges.values()])
        return If(inside, substitute(stmt.body, values))
    return with_init_inline(stmt) if isinstance(stmt, Block) else stmt


def _hoist_within(stmt: Stmt) -> Stmt | Body:
    """A block under a loop that depends on data: its init still runs when that loop is empty."""
    if isinstance(stmt, For) and len(stmt.body) == 1 and isinstance(block := stmt.body[0], Block) and block.init:
        if [axis.binding for axis in block.axes if axis.kind == "R"] == [stmt.var] and not block.guard:
            init = substitute(block.init, {axis.var: axis.binding for axis in block.axes})
            return (*init, replace(stmt, body=(replace(block, init=()),)))
    return stmt


def _opaque(body: Body) -> Body:
    if not find(Block, body) and not find(Unravel, body):
        return body
    return rewrite_statements(rewrite_statements(body, _hoist_within), _dissolve)


class _Blocker:
    def __init__(self, temporaries: tuple[Buffer, ...]) -> None:
        self.temporaries = list(temporaries)

    def body(self, body: Body, loops: tuple[Var, ...], conditions: tuple[Expr, ...], context: Context) -> Body:
        return tuple(new for stmt in body for new in self._statement(stmt, loops, conditions, context))

    def _statement(self, stmt: Stmt, loops: tuple[Var, ...], conditions: tuple[Expr, ...], context: Context) -> Body:
        match stmt:
            case For() | Unravel() if _opens(stmt):
                level = level_of(stmt, context)
                inner = (*loops, *level.ranges) if isinstance(stmt, For) else loops
                body = self.body(stmt.body, inner, conditions, level.context)
                return (replace(stmt, body=body),) if body else ()
            case If() if _opens(stmt):
                then = self.body(stmt.then, loops, (*conditions, stmt.condition), context)
                return then + self.body(stmt.otherwise, loops, (*conditions, negate(stmt.condition)), context)
            case Allocate() if has_fixed_shape(stmt.buffer) and (_opens(stmt) or _effects((stmt,), frozenset()) > 1):
                if expansion := expand(stmt.buffer, loops, context):
                    self.temporaries.append(expansion.buffer)
                    return self.body(redirect(stmt.body, stmt.buffer, expansion), loops, conditions, context)
            case Block() if find(Block, stmt.body) or (not stmt.axes and not stmt.init and any(map(_opens, stmt.body))):
                return _named(self.body(with_init_inline(stmt), loops, conditions, context), stmt.name)
            case Block():
                return (map_bodies(replace(stmt, guard=(*conditions, *stmt.guard)), _opaque),)
        body = _opaque((stmt,))
        if not written_buffers(body) and not any(isinstance(each, (Assert, Prefetch)) for each in statements(body)):
            return ()
        return (Block(PLAIN, (), (If(all_of(conditions), body),) if conditions else body),)


def _named(body: Body, name: str) -> Body:
    """Give the name of a dissolved block to the last plain block in it."""
    plain = [block for block in find(Block, body) if block.name == PLAIN]
    return rewrite_statements(body, lambda s: replace(s, name=PLAIN + name) if plain and s is plain[-1] else s)


def expand(buffer: Buffer, loops: tuple[Var, ...], context: Context) -> Load | None:
    """A buffer with a copy of `buffer` for each iteration of `loops`, and the indices that pick the current one."""
    indices, extents = [], []
    for var in loops:
        low, high = (bound(Poly.of(var), context.ranges) for bound in (context.lower, context.upper))
        if low is None or high is None:
            return None
        indices.append(to_expr(Poly.of(var) - low))
        extents.append(to_expr(simplify(maximum(high - low + 1, Poly.of(0)), Context())))
    alignments = tuple((axis + len(loops), factor, offset) for axis, factor, offset in buffer.alignments)
    return Load(replace(buffer, shape=(*extents, *buffer.shape), alignments=alignments), tuple(indices))


def redirect(body: Body, buffer: Buffer, copy: Load) -> Body:
    def change(cell: Load) -> Load:
        return Load(copy.buffer, copy.indices + cell.indices, cell.span) if cell.buffer is buffer else cell

    def restore(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and buffer in stmt.stores:
            return replace(stmt, stores=tuple(copy.buffer if each is buffer else each for each in stmt.stores))
        return stmt

    return rewrite_statements(rewrite_accesses(body, change), restore)


def make_blocks(raw: Function) -> Function:
    blocker = _Blocker(raw.temporaries)
    body = blocker.body(rewrite_statements(raw.body, _prepare), (), (), root_context(raw.requires))
    return replace(raw, body=body, temporaries=tuple(blocker.temporaries))
