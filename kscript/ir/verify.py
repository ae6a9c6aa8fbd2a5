"""Checks that IR keeps the rules that `nodes` states. A failure is a fault in the compiler, not in the kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NoReturn

from kscript.ir.containers import ACCESSES
from kscript.ir.dtypes import BOOL, INT64
from kscript.ir.intrinsics import INTERNAL, MATH, PRIMITIVES
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import (
    Allocate,
    Assert,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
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
    LoopKind,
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
from kscript.ir.printer import expression, statements
from kscript.ir.reducers import REDUCERS
from kscript.ir.scalars import convert_number
from kscript.ir.traverse import find, reads_memory, subexpressions, variables

_ARITIES = {**MATH, **PRIMITIVES, **INTERNAL}
_BITWISE = ("and", "or", "xor")


class MalformedError(AssertionError):
    """IR that no pass should have built."""


def _fail(problem: str, culprit: Stmt | str) -> NoReturn:
    text = culprit if isinstance(culprit, str) else statements([culprit]).partition("\n")[0]
    raise MalformedError(f"{problem}: {text}")


def _is_exact(const: Const) -> bool:
    kind = float if const.dtype.is_float else bool if const.dtype is BOOL else int
    return type(const.value) is kind and repr(convert_number(const.value, const.dtype)) == repr(const.value)


def _is_well_typed(expr: Expr) -> bool:
    match expr:
        case Const():
            return _is_exact(expr)
        case Load(buffer, indices):
            return len(indices) == len(buffer.shape) and all(index.dtype is INT64 for index in indices)
        case Binary(op, left, right) if left.dtype is right.dtype:
            if expr.dtype.is_float:
                return op not in (*_BITWISE, "shl", "shr")
            return op in _BITWISE if expr.dtype is BOOL else op != "div"
        case Binary(_, left, right) | Compare(_, left, right):
            return left.dtype is right.dtype
        case Unary(op, value):
            return (op == "not") == (value.dtype is BOOL) and not (op == "invert" and value.dtype.is_float)
        case Select(condition, then, otherwise):
            return condition.dtype is BOOL and then.dtype is otherwise.dtype
        case Call(name, args):
            return name in ACCESSES or (name in _ARITIES and _ARITIES[name] in (None, len(args)))
        case Checked(value, size):
            return value.dtype is size.dtype is INT64
    return True


@dataclass(frozen=True, slots=True)
class _Scope:
    """`outer` is what a block's body may mention besides its axes. `open` marks the loops outside any block."""

    names: frozenset[Var | Buffer]
    outer: frozenset[Var | Buffer]
    open: bool
    in_loop: bool = False

    def plus(self, named: Iterable[Var | Buffer]) -> "_Scope":
        names = set(self.names)
        for each in named:
            if each in names:
                _fail("declared inside its own scope", each.name)
            names.add(each)
        return replace(self, names=frozenset(names))

    def check(self, *exprs: Expr) -> None:
        for expr in subexpressions(*exprs):
            named = expr.buffer if isinstance(expr, Load) else expr
            if isinstance(named, (Var, Buffer)) and named not in self.names:
                _fail("used outside its scope", named.name)
            if not _is_well_typed(expr):
                _fail("badly typed", expression(expr))

    def check_all(self, kind: object, stmt: Stmt, *exprs: Expr) -> None:
        self.check(*exprs)
        if any(expr.dtype is not kind for expr in exprs):
            _fail(f"needs {kind}", stmt)


def _check_update(update: Reduce, scope: _Scope) -> None:
    scope.check(*update.cells, *update.values)
    if update.reducer not in REDUCERS or len(update.cells) != len(update.values):
        _fail("not a reducer on these cells", update.reducer)
    for cell, value in zip(update.cells, update.values, strict=True):
        wider = cell.dtype.is_float and value.dtype.is_float and value.dtype.bits > cell.dtype.bits
        if cell.dtype is not value.dtype and not wider:
            _fail(f"updates a {cell.dtype} with a {value.dtype}", update)


def _check_block(block: Block, scope: _Scope) -> None:
    if not scope.open:
        inner = scope
    elif reads_memory(*block.guard, *(axis.binding for axis in block.axes)):
        _fail("a guard or a binding reads memory", block)
    else:
        inner = _Scope(scope.outer, scope.outer, open=False)
    scope.check_all(BOOL, block, *block.guard)
    for axis in block.axes:
        scope.check_all(INT64, block, axis.binding)
        inner.check_all(INT64, block, axis.start, axis.stop)
        inner = inner.plus([axis.var])
    _check_body(block.init, inner)
    _check_body(block.body, inner)


def _check_statement(stmt: Stmt, scope: _Scope) -> None:
    if scope.open and not isinstance(stmt, (For, Unravel, Block)):
        _fail("outside any block", stmt)
    match stmt:
        case Store(buffer, indices, value):
            scope.check_all(buffer.dtype, stmt, Load(buffer, indices), value)
        case Reduce():
            _check_update(stmt, scope)
        case Prefetch(buffer, indices):
            scope.check(Load(buffer, indices))
        case If(condition, then, otherwise):
            scope.check_all(BOOL, stmt, condition)
            _check_body(then, scope)
            _check_body(otherwise, scope)
        case For():
            scope.check_all(INT64, stmt, stmt.start, stmt.stop)
            if (stmt.kind is LoopKind.THREAD) != bool(stmt.thread_axis) or not scope.names.issuperset(stmt.stores):
                _fail("wrongly marked", stmt)
            _check_body(stmt.body, replace(scope.plus([stmt.var]), in_loop=True))
        case Unravel(index, parts, extents, body):
            scope.check_all(INT64, stmt, index, *extents)
            if len(parts) != len(extents):
                _fail("needs one extent per part", stmt)
            _check_body(body, scope.plus(parts))
        case While(condition, body):
            scope.check_all(BOOL, stmt, condition)
            _check_body(body, replace(scope, in_loop=True))
        case Assert(condition):
            scope.check_all(BOOL, stmt, condition)
        case Allocate(buffer, body):
            scope.check_all(INT64, stmt, *buffer.shape)
            _check_body(body, scope.plus([buffer]))
        case Block():
            _check_block(stmt, scope)
        case Jump() if not scope.in_loop:
            _fail("outside any loop", stmt)
        case Let():
            _fail("belongs in lowered IR", stmt)


def _check_body(body: Body, scope: _Scope) -> None:
    for stmt in body:
        _check_statement(stmt, scope)


def verify(function: Function, blocked: bool = True) -> None:
    """Raise `MalformedError` unless `function` is well typed and well scoped, and has blocks if it is `blocked`."""
    passed = [param.value for param in function.params]
    arrays = [value for value in passed if isinstance(value, Buffer)]
    layouts = [part for array in arrays for part in (*array.shape, *(array.strides or ()))]
    own = [*(result.buffer for result in function.results), *function.temporaries]
    scope = _Scope(frozenset(), frozenset(), open=False).plus([*variables(*layouts) - set(passed), *passed, *own])
    with deep_recursion():
        scope.check(*(size for buffer in own for size in buffer.shape))
        _check_body(function.requires, scope)
        _check_body(function.body, replace(scope, outer=scope.names, open=blocked))
    names = [block.name for block in find(Block, function.body)]
    if blocked and len(set(names)) < len(names):
        _fail("two blocks have one name", next(name for name in names if names.count(name) > 1))
