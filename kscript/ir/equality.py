"""Comparing and hashing IR by structure."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import TypeAlias

from kscript.errors import Span
from kscript.ir.build import conjuncts
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Checked,
    Compare,
    Const,
    Expr,
    For,
    Function,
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
from kscript.ir.scalars import convert_number
from kscript.ir.traverse import expressions, operands

Node: TypeAlias = Function | Stmt | Expr | Body

_EXPRESSIONS = (Const, Var, Load, Cast, Unary, Binary, Compare, Select, Call, Checked)


class _Encoder:
    """Describes IR in plain tuples. Each distinct expression is a number in `table`, so shared nodes cost nothing.

    Variables and buffers are numbered as they are declared; one that is not declared stands for itself. With
    `verbatim`, the description also has all that an error message shows: names, labels and source lines.
    """

    def __init__(self, table: dict[Hashable, int], verbatim: bool = False) -> None:
        self._table = table
        self._verbatim = verbatim
        self._numbers: dict[Expr | Buffer, int] = {}
        self._declared = 0
        self._sizes_are_declared = False

    def _intern(self, description: Hashable) -> int:
        return self._table.setdefault(description, len(self._table))

    def _shown(self, *texts: str | Span | None) -> Hashable:
        return tuple(text.lasting() if isinstance(text, Span) else text for text in texts) if self._verbatim else ()

    def _declare(self, named: Var | Buffer) -> int:
        self._declared += 1
        if named in self._numbers:  # blocks may share axes, and the expressions over them
            self._numbers = {node: n for node, n in self._numbers.items() if isinstance(node, (Var, Buffer))}
        details: Hashable = named.role if isinstance(named, Var) else self._layout(named)
        number = self._numbers[named] = self._intern(
            (self._declared, named.dtype.name, details, self._shown(named.name))
        )
        return number

    def _layout(self, buffer: Buffer) -> Hashable:
        strides = buffer.strides and self._all(buffer.strides)
        return self._all(buffer.shape), buffer.scope, strides, buffer.alignments, buffer.container

    def _reference(self, named: Var | Buffer) -> int:
        if named in self._numbers:
            return self._numbers[named]
        return self._declare(named) if self._sizes_are_declared else self._intern(named)

    def _all(self, exprs: tuple[Expr, ...]) -> tuple[int, ...]:
        return tuple([self.expression(expr) for expr in exprs])

    def expression(self, expr: Expr) -> int:
        if (number := self._numbers.get(expr)) is not None:
            return number
        details: Hashable
        match expr:
            case Var():
                return self._reference(expr)
            case Const():
                details = expr.value.hex() if isinstance(expr.value, float) else int(expr.value), expr.dtype.name
            case Binary() | Compare() | Unary():
                details = expr.op
            case Load():
                details = self._reference(expr.buffer), self._shown(expr.span)
            case Cast(dtype, Const(value)):  # source cannot spell this without folding it
                return self.expression(Const(convert_number(value, dtype), dtype))
            case Cast():
                details = expr.dtype.name
            case Select():
                details = expr.rare
            case Call():
                details = expr.name, expr.dtype.name
            case Checked():
                details = expr.from_end, self._shown(expr.label, expr.span)
        number = self._numbers[expr] = self._intern((type(expr).__name__, details, self._all(operands(expr))))
        return number

    def body(self, body: Body) -> Hashable:
        return tuple(self._flattened(body))

    def _flattened(self, body: Body) -> Iterator[Hashable]:
        """Source does not say where an allocation ends, so only its start counts."""
        pending = list(reversed(body))
        while pending:
            stmt = pending.pop()
            if isinstance(stmt, Allocate):
                yield "Allocate", self._declare(stmt.buffer), self._verbatim and len(stmt.body)
                pending += reversed(stmt.body)
            else:
                yield type(stmt).__name__, self._block(stmt) if isinstance(stmt, Block) else self._statement(stmt)

    def _block(self, block: Block) -> Hashable:
        axes = [
            (self._all((axis.start, axis.stop, axis.binding)), axis.kind, self._declare(axis.var))
            for axis in block.axes
        ]
        guard = self._all(tuple(term for condition in block.guard for term in conjuncts(condition)))
        return block.name, tuple(axes), guard, block.streaming, self.body(block.init), self.body(block.body)

    def _statement(self, stmt: Stmt) -> Hashable:
        own = self._all(expressions(stmt))
        match stmt:
            case Store():
                return own, self._reference(stmt.buffer), stmt.streaming, self._shown(stmt.span)
            case For():
                stores = tuple(map(self._reference, stmt.stores))
                marks = stmt.kind.value, stmt.thread_axis, stores, stmt.stages, stmt.intrinsic
                return own, marks, self._declare(stmt.var), self.body(stmt.body)
            case Reduce():
                return own, stmt.reducer, stmt.atomic
            case If():
                return own, self.body(stmt.then), self.body(stmt.otherwise)
            case Unravel():
                return own, tuple(map(self._declare, stmt.parts)), self.body(stmt.body)
            case While():
                return own, self.body(stmt.body)
            case Assert():
                return own, stmt.failure, self._shown(stmt.message, stmt.span)
            case Let():
                return own, self._declare(stmt.var)
            case Prefetch():
                return own, self._reference(stmt.buffer)
        assert isinstance(stmt, Jump)
        return stmt.kind

    def function(self, function: Function) -> Hashable:
        self._sizes_are_declared = True
        params = tuple(
            (
                param.name,
                self._reference(param.value),
                param.default and self.expression(param.default),
                param.weak,
                param.keyword_only,
                param.made,
            )
            for param in function.params
        )
        results = tuple((self._declare(result.buffer), result.scalar, result.weak) for result in function.results)
        temporaries = tuple(map(self._declare, function.temporaries))
        flags = (
            function.returns_tuple,
            function.fastmath,
            function.auto,
            function.handed_back,
            self._shown(function.name),
        )
        return params, results, temporaries, flags, self.body(function.requires), self.body(function.body)

    def node(self, node: Node) -> Hashable:
        if isinstance(node, _EXPRESSIONS):
            return self.expression(node)
        if isinstance(node, Function):
            return self.function(node)
        return self.body(node if isinstance(node, tuple) else (node,))


def equal(first: Node, second: Node) -> bool:
    """Whether two functions, statements or expressions are the same but for positions and the names they declare.

    The names of parameters and blocks count, since callers and schedules use them. 0.0 and -0.0 differ.
    """
    if first is second:
        return True
    table: dict[Hashable, int] = {}
    if isinstance(first, _EXPRESSIONS):
        return _Encoder(table).node(first) == _Encoder(table).node(second)
    with deep_recursion():
        return _Encoder(table).node(first) == _Encoder(table).node(second)


def content_hash(function: Function) -> str:
    """A digest that is the same in every process, and differs wherever compiled code or its messages could."""
    table: dict[Hashable, int] = {}
    with deep_recursion():
        description = _Encoder(table, verbatim=True).function(function)
        return hashlib.sha256(ascii((description, list(table))).encode()).hexdigest()
