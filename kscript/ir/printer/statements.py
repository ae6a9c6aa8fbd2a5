"""Statements as lines of Python."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from kscript.errors import RAISED
from kscript.ir.build import ZERO, all_of, is_const
from kscript.ir.equality import equal
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Axis,
    Block,
    Body,
    Buffer,
    Effect,
    Expr,
    For,
    If,
    Jump,
    Let,
    LoopKind,
    Prefetch,
    Reduce,
    Stmt,
    Store,
    Unary,
    Unravel,
    Var,
    While,
)
from kscript.ir.printer.expressions import ExpressionPrinter, as_tuple, quoted
from kscript.ir.printer.naming import Naming
from kscript.ir.promotion import SYMBOLS
from kscript.ir.traverse import find, reads_memory, substitution, variables

INDENT = "    "

_MARKS = {LoopKind.PARALLEL: "parallel", LoopKind.VECTORIZED: "vectorized", LoopKind.UNROLLED: "unroll"}
_AXIS_FUNCTIONS = {"S": "spatial", "R": "reduce", "O": "ordered"}


def _is_plain(loop: For) -> bool:
    return loop.kind is LoopKind.SERIAL and is_const(loop.start, 0) and not reads_memory(loop.stop)


def _has_marks(loop: For) -> bool:
    return bool(loop.stores or loop.stages > 1 or loop.intrinsic)


def _grid(outer: For) -> list[For]:
    """The loops from `outer` inwards that one `ks.grid` can stand for."""
    nest = [outer]
    while _is_plain(last := nest[-1]) and not _has_marks(last) and len(last.body) == 1:
        inner = last.body[0]
        if not isinstance(inner, For) or not _is_plain(inner) or variables(inner.stop) & {loop.var for loop in nest}:
            break
        nest.append(inner)
    return nest if len(nest) == 1 or not find(Jump, _outside_blocks(nest[-1].body)) else [outer]


def _outside_blocks(body: Body) -> list[Stmt]:
    return [stmt for stmt in body if not isinstance(stmt, Block)]


class StatementPrinter:
    def __init__(self, names: Naming) -> None:
        self.names = names
        self.text = ExpressionPrinter(names)
        self.lines: list[str] = []
        self._depth = 0
        self._bounds: dict[Expr, tuple[Expr, Expr]] = {}

    def line(self, text: str) -> None:
        self.lines.append(INDENT * self._depth + text)

    @contextmanager
    def indented(self) -> Iterator[None]:
        self._depth += 1
        before = len(self.lines)
        with self.names.scope():
            yield
        if len(self.lines) == before:
            self.line("pass")
        self._depth -= 1

    def _suite(self, head: str, body: Body) -> None:
        self.line(head)
        with self.indented():
            self.body(body)

    def body(self, body: Sequence[Stmt]) -> None:
        pending = list(reversed(body))
        while pending:
            stmt = pending.pop()
            if isinstance(stmt, Allocate):
                self.allocation(stmt.buffer)
                pending += reversed(stmt.body)
            else:
                self._statement(stmt)

    def allocation(self, buffer: Buffer) -> None:
        args = [as_tuple([self.text(size) for size in buffer.shape]), quoted(buffer.dtype.name)]
        args += [f"scope={quoted(buffer.scope)}"] * (buffer.scope != "global")
        args += [f"align={buffer.alignments}"] * bool(buffer.alignments)
        self.line(f"{self.names.declare(buffer)} = {self.text.ks('alloc_buffer', *args)}")

    def _statement(self, stmt: Stmt) -> None:
        text = self.text
        match stmt:
            case Store(buffer, _, value) if buffer.container:
                self.line(text(value))
            case Store(buffer, indices, value):
                self.line(f"{text.cell(buffer, indices)} = {text.stored(value)}" + "  # streaming" * stmt.streaming)
            case For():
                self._loop(stmt)
            case Block():
                self._block(stmt)
            case Reduce():
                self.line(self._update(stmt))
            case If():
                self._branch(stmt)
            case Unravel(index, parts, extents, body):
                with self.names.scope():
                    self._bounds.update({part: (ZERO, extent) for part, extent in zip(parts, extents, strict=True)})
                    digits = text.ks("unravel", *map(text, (index, *extents)))
                    self._suite(f"for {', '.join(map(self.names.declare, parts))} in {digits}:", body)
            case While(condition, body):
                self._suite(f"while {text(condition)}:", body)
            case Jump(kind):
                self.line(kind)
            case Assert():
                self._check(stmt)
            case Prefetch(buffer, indices):
                self.line(text.ks("prefetch", text.cell(buffer, indices)))
            case Effect(name, cells, values):
                self.line(f"{name}({', '.join(map(text, (*cells, *values)))})")
            case Let(var, value):
                bound = text(value)
                self.line(f"{self.names.declare(var)} = {bound}")

    def _update(self, update: Reduce) -> str:
        cells = [self.text(cell) for cell in update.cells]
        values = [
            self.text.stored(value) if value.dtype is cell.dtype else self.text.condition(value)
            for cell, value in zip(update.cells, update.values, strict=True)
        ]
        if update.reducer in SYMBOLS:
            return f"{cells[0]} {SYMBOLS[update.reducer]}= {values[0]}"
        args = (cells[0], values[0]) if len(cells) == 1 else (as_tuple(cells), as_tuple(values))
        return f"{', '.join(cells)} = {self.text.ks(update.reducer, *args)}"

    def _branch(self, branch: If) -> None:
        self._suite(f"if {self.text.condition(branch.condition)}:", branch.then)
        while len(rest := branch.otherwise) == 1 and isinstance(rest[0], If):
            branch = rest[0]
            self._suite(f"elif {self.text.condition(branch.condition)}:", branch.then)
        if rest:
            self._suite("else:", rest)

    def _check(self, check: Assert) -> None:
        condition = self.text.condition(check.condition)
        message = quoted(check.message) + (
            f".format({', '.join(map(self.text, check.values))})" if check.values else ""
        )
        if check.failure == "assert":
            self.line(f"assert {condition}" + f", {message}" * (check.message != condition))
            return
        self.line(f"if {self.text(Unary('not', check.condition))}:")
        with self.indented():
            declines = check.failure == "decline"
            self.line(
                "return NotImplemented"
                if declines
                else f"raise {self.names.outer(RAISED[check.failure].__name__)}({message})"
            )

    def _iterator(self, loop: For) -> str:
        bounds = [self.text.integer(bound) for bound in (loop.start, loop.stop)[is_const(loop.start, 0) :]]
        if loop.kind is LoopKind.SERIAL:
            return f"{self.names.outer('range')}({', '.join(bounds)})"
        if loop.kind is LoopKind.THREAD:
            return self.text.ks("thread_binding", *bounds, quoted(loop.thread_axis))
        return self.text.ks(_MARKS[loop.kind], *bounds)

    def _loop(self, outer: For) -> None:
        nest = _grid(outer)
        iterator = self.text.ks("grid", *(self.text(loop.stop) for loop in nest)) if nest[1:] else self._iterator(outer)
        self._bounds.update({loop.var: (loop.start, loop.stop) for loop in nest})
        with self.names.scope():
            self.line(f"for {', '.join([self.names.declare(loop.var) for loop in nest])} in {iterator}:")
            with self.indented():
                if nest[-1].stores:
                    self.line(self.text.ks("store_at", *map(self.names.of, nest[-1].stores)))
                if nest[-1].stages > 1:
                    self.line(self.text.ks("pipeline", str(nest[-1].stages)))
                if nest[-1].intrinsic:
                    self.line(self.text.ks("tensorize", quoted(nest[-1].intrinsic)))
                self.body(nest[-1].body)

    def _is_whole_loop(self, axis: Axis, earlier: Sequence[Axis]) -> bool:
        if axis.binding not in self._bounds:
            return False
        over_axes = substitution({other.binding: other.var for other in earlier if isinstance(other.binding, Var)})
        return all(map(equal, map(over_axes, self._bounds[axis.binding]), (axis.start, axis.stop)))

    def _axes(self, axes: Sequence[Axis]) -> None:
        text, whole = self.text, {axis: self._is_whole_loop(axis, axes[:n]) for n, axis in enumerate(axes)}
        for remapped, run in groupby(axes, whole.get):
            group = list(run)
            if remapped:
                kinds, loops = "".join(axis.kind for axis in group), ", ".join(text(axis.binding) for axis in group)
                names = ", ".join([self.names.declare(axis.var) for axis in group])
                self.line(f"{names} = {text.ks('axis.remap', quoted(kinds), f'[{loops}]')}")
                continue
            for axis in group:
                extent = text(axis.stop) if is_const(axis.start, 0) else f"({text(axis.start)}, {text(axis.stop)})"
                value = text.ks(f"axis.{_AXIS_FUNCTIONS[axis.kind]}", extent, text(axis.binding))
                self.line(f"{self.names.declare(axis.var)} = {value}")

    def _block(self, block: Block) -> None:
        self.line(f"with {self.text.ks('block', quoted(block.name), *['streaming=True'] * block.streaming)}:")
        with self.indented():
            self._axes(block.axes)
            if block.guard:
                self.line(self.text.ks("where", self.text(all_of(block.guard))))
            if any(update.atomic for update in find(Reduce, block.body)):
                self.line(self.text.ks("atomic"))
            if block.init:
                self._suite(f"with {self.text.ks('init')}:", block.init)
            self.body(block.body)
