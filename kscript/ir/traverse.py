"""Walking and rebuilding trees. A rebuild returns the very same node wherever nothing changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from operator import is_
from typing import TypeVar

from kscript.ir.nodes import (
    Allocate,
    Assert,
    Axis,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Effect,
    Expr,
    For,
    If,
    Jump,
    Let,
    Load,
    Prefetch,
    Reduce,
    Select,
    Stmt,
    Store,
    Unary,
    Unravel,
    Var,
    While,
)

ExprMap = Callable[[Expr], Expr]
BodyMap = Callable[[Body], Body]
_Node = TypeVar("_Node")


def _same(new: tuple[object, ...], old: tuple[object, ...]) -> bool:
    return len(new) == len(old) and all(map(is_, new, old))


def operands(expr: Expr) -> tuple[Expr, ...]:
    if isinstance(expr, (Var, Const)):
        return ()
    if isinstance(expr, (Binary, Compare)):
        return expr.left, expr.right
    if isinstance(expr, Load):
        return expr.indices
    if isinstance(expr, (Cast, Unary)):
        return (expr.value,)
    if isinstance(expr, Select):
        return expr.condition, expr.then, expr.otherwise
    return expr.args if isinstance(expr, Call) else (expr.value, expr.size)


def map_operands(expr: Expr, change: ExprMap) -> Expr:
    old = operands(expr)
    new = tuple([change(operand) for operand in old])
    if _same(new, old):
        return expr
    match expr:
        case Binary():
            return Binary(expr.op, new[0], new[1])
        case Load():
            return Load(expr.buffer, new, expr.span)
        case Compare():
            return Compare(expr.op, new[0], new[1])
        case Select():
            return Select(new[0], new[1], new[2], expr.rare)
        case Call():
            return Call(expr.name, new, expr.dtype)
        case Checked():
            return replace(expr, value=new[0], size=new[1])
        case Cast() | Unary():
            return replace(expr, value=new[0])
    return expr


def expressions(stmt: Stmt) -> tuple[Expr, ...]:
    """The statement's own expressions, without those of the statements inside it."""
    match stmt:
        case Store():
            return (*stmt.indices, stmt.value)
        case For():
            return (stmt.start, stmt.stop) if stmt.work is None else (stmt.start, stmt.stop, stmt.work)
        case If() | While():
            return (stmt.condition,)
        case Reduce() | Effect():
            return (*stmt.cells, *stmt.values)
        case Block():
            return (*(part for axis in stmt.axes for part in (axis.start, axis.stop, axis.binding)), *stmt.guard)
        case Unravel():
            return (stmt.index, *stmt.extents)
        case Assert():
            return (stmt.condition, *stmt.values)
        case Let():
            return (stmt.value,)
        case Prefetch():
            return stmt.indices
    return ()


def map_expressions(stmt: Stmt, change: ExprMap) -> Stmt:
    """Change the statement's own expressions. The shapes of buffers are not among them."""
    old = expressions(stmt)
    new = tuple([change(expr) for expr in old])
    if _same(new, old):
        return stmt
    match stmt:
        case Store():
            return Store(stmt.buffer, new[:-1], new[-1], stmt.span, stmt.streaming)
        case For():
            return replace(stmt, start=new[0], stop=new[1], work=new[2] if new[2:] else None)
        case If() | While():
            return replace(stmt, condition=new[0])
        case Reduce() | Effect():
            cells = tuple(cell for cell in new[: len(stmt.cells)] if isinstance(cell, Load))
            return replace(stmt, cells=cells, values=new[len(stmt.cells) :])
        case Block():
            axes = tuple(
                Axis(axis.var, new[3 * n], new[3 * n + 1], new[3 * n + 2], axis.kind)
                for n, axis in enumerate(stmt.axes)
            )
            return replace(stmt, axes=axes, guard=new[3 * len(axes) :])
        case Unravel():
            return replace(stmt, index=new[0], extents=new[1:])
        case Assert():
            return replace(stmt, condition=new[0], values=new[1:])
        case Let():
            return Let(stmt.var, new[0])
        case Prefetch():
            return Prefetch(stmt.buffer, new)
    return stmt


def bodies(stmt: Stmt) -> tuple[Body, ...]:
    if isinstance(stmt, (For, Unravel, While, Allocate)):
        return (stmt.body,)
    if isinstance(stmt, If):
        return stmt.then, stmt.otherwise
    return (stmt.init, stmt.body) if isinstance(stmt, Block) else ()


def map_bodies(stmt: Stmt, change: BodyMap) -> Stmt:
    old = bodies(stmt)
    new = [change(body) for body in old]
    if all(map(_same, new, old)):
        return stmt
    if isinstance(stmt, If):
        return If(stmt.condition, new[0], new[1])
    if isinstance(stmt, Block):
        return replace(stmt, init=new[0], body=new[1])
    assert isinstance(stmt, (For, Unravel, While, Allocate))
    return replace(stmt, body=new[0])


def subexpressions(*roots: Expr) -> Iterator[Expr]:
    """Every distinct node under `roots`, parents first."""
    seen: set[Expr] = set()
    pending = list(reversed(roots))
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            pending += reversed(operands(expr))


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, in source order."""
    pending = list(body)[::-1]
    while pending:
        stmt = pending.pop()
        yield stmt
        for inner in reversed(bodies(stmt)):
            pending += reversed(inner)


def find(kind: type[_Node], body: Iterable[Stmt]) -> list[_Node]:
    return [stmt for stmt in statements(body) if isinstance(stmt, kind)]


def all_expressions(body: Iterable[Stmt]) -> Iterator[Expr]:
    return subexpressions(*(expr for stmt in statements(body) for expr in expressions(stmt)))


def variables(*roots: Expr) -> set[Var]:
    return {expr for expr in subexpressions(*roots) if isinstance(expr, Var)}


def reads_memory(*roots: Expr) -> bool:
    return any(isinstance(expr, Load) for expr in subexpressions(*roots))


def is_fixed(*roots: Expr) -> bool:
    """Whether the values are known as soon as the kernel is called."""
    return not reads_memory(*roots) and all(var.role != "index" for var in variables(*roots))


def surely_read(*roots: Expr) -> Iterator[Load]:
    """The loads that are outside the lazy sides of selects."""
    for expr in roots:
        if isinstance(expr, Load):
            yield expr
        yield from surely_read(*((expr.condition,) if isinstance(expr, Select) else operands(expr)))


def has_fixed_shape(buffer: Buffer) -> bool:
    return is_fixed(*buffer.shape)


def jumps(body: Body, kinds: tuple[str, ...] = ("break", "continue")) -> bool:
    """Whether `body` has a jump of these kinds that belongs to the loop around it."""
    return any(
        stmt.kind in kinds if isinstance(stmt, Jump) else any(jumps(inner, kinds) for inner in bodies(stmt))
        for stmt in body
        if not isinstance(stmt, (For, While))
    )


def written_buffers(body: Iterable[Stmt]) -> list[Buffer]:
    """In order of first write."""
    found: dict[Buffer, None] = {}
    for stmt in statements(body):
        if isinstance(stmt, Store):
            found[stmt.buffer] = None
        elif isinstance(stmt, Reduce):
            found.update(dict.fromkeys(cell.buffer for cell in stmt.cells))
    return list(found)


def read_buffers(body: Iterable[Stmt]) -> list[Buffer]:
    """In order of first read. A `Reduce` reads its cells."""
    return list(dict.fromkeys(expr.buffer for expr in all_expressions(body) if isinstance(expr, Load)))


def bound_inside(body: Body) -> Iterator[Var]:
    for stmt in statements(body):
        yield from (stmt.var,) if isinstance(stmt, (For, Let)) else stmt.parts if isinstance(stmt, Unravel) else ()


def free_names(body: Body) -> list[Var | Buffer]:
    """The variables and buffers that lowered statements take from outside, in a fixed order."""
    inside = list(statements(body))
    temporaries = [stmt.buffer for stmt in inside if isinstance(stmt, Allocate)]
    shapes = subexpressions(*(extent for buffer in temporaries for extent in buffer.shape))
    used: list[Var | Buffer] = [stmt.buffer for stmt in inside if isinstance(stmt, (Store, Prefetch))]
    for expr in (*all_expressions(body), *shapes):
        if isinstance(expr, (Var, Load)):
            used.append(expr if isinstance(expr, Var) else expr.buffer)
    own = {*bound_inside(body), *temporaries}
    return [name for name in dict.fromkeys(used) if name not in own]


def bottom_up(rule: ExprMap) -> ExprMap:
    """Apply `rule` to every node, operands first. Shared nodes are visited once and stay shared."""
    done: dict[Expr, Expr] = {}

    def visit(expr: Expr) -> Expr:
        result = done.get(expr)
        if result is None:
            result = done[expr] = rule(map_operands(expr, visit))
        return result

    return visit


def rewrite_statements(body: Body, rule: Callable[[Stmt], Stmt | Body]) -> Body:
    """Apply `rule` to every statement, inner ones first. It may return several statements, or none."""
    result: list[Stmt] = []
    for stmt in body:
        new = rule(map_bodies(stmt, lambda inner: rewrite_statements(inner, rule)))
        result += new if isinstance(new, tuple) else (new,)
    return tuple(result)


def rewrite_expressions(body: Body, change: ExprMap) -> Body:
    return rewrite_statements(body, lambda stmt: map_expressions(stmt, change))


def substitution(values: Mapping[Var, Expr]) -> ExprMap:
    return bottom_up(lambda expr: values.get(expr, expr) if isinstance(expr, Var) else expr)


def _resized(allocation: Allocate, change: ExprMap) -> Allocate:
    buffer = allocation.buffer
    if _same(shape := tuple(map(change, buffer.shape)), buffer.shape):
        return allocation
    resized = replace(buffer, shape=shape)
    return Allocate(resized, replace_buffers(allocation.body, {buffer: resized}))


def substitute(body: Body, values: Mapping[Var, Expr]) -> Body:
    """Replace variables everywhere, also in the shapes of the buffers that `body` allocates."""
    change = substitution(values)

    def rule(stmt: Stmt) -> Stmt:
        return _resized(stmt, change) if isinstance(stmt, Allocate) else map_expressions(stmt, change)

    return rewrite_statements(body, rule) if values else body


def rewrite_accesses(body: Body, rule: Callable[[Load], Load]) -> Body:
    """Redirect every read, write and prefetch. `rule` sees each as the `Load` of its cell."""
    change = bottom_up(lambda expr: rule(expr) if isinstance(expr, Load) else expr)

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Allocate):
            return _resized(stmt, change)
        stmt = map_expressions(stmt, change)
        if isinstance(stmt, (Store, Prefetch)):
            old = Load(stmt.buffer, stmt.indices)
            if (new := rule(old)) is not old:
                return replace(stmt, buffer=new.buffer, indices=new.indices)
        return stmt

    return rewrite_statements(body, visit)


def replace_buffers(body: Body, buffers: Mapping[Buffer, Buffer]) -> Body:
    """Swap buffers for others of the same rank."""

    def redirect(cell: Load) -> Load:
        return Load(buffers[cell.buffer], cell.indices, cell.span) if cell.buffer in buffers else cell

    def redeclare(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Allocate) and stmt.buffer in buffers:
            return Allocate(buffers[stmt.buffer], stmt.body)
        if isinstance(stmt, For) and any(buffer in buffers for buffer in stmt.stores):
            return replace(stmt, stores=tuple(buffers.get(buffer, buffer) for buffer in stmt.stores))
        return stmt

    return rewrite_statements(rewrite_accesses(body, redirect), redeclare)
