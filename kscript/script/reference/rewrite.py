"""Rewrites a function's tree so that its operators, stores and calls have the language's meaning.

Statements stay on their lines and locals keep their names. The parser's facts say what each name refers to, and which
type a value has on the paths that a call does not take; every value is computed here, by Python.
"""

import ast
import builtins
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType
from typing import Any, TypeVar

import numpy as np

from kscript.ir.scalars import as_dtype
from kscript.script import annotations, elementwise, functions
from kscript.script.annotations import ElementType, SizeExpr
from kscript.script.containers import is_container_class
from kscript.script.parser.facts import ArrayFact, CallPath, ContainerFact, Facts, NumberFact
from kscript.script.reference import arithmetic, containers, library
from kscript.script.reference.inits import RANGE, Hoister, callee_of, changed
from kscript.script.source import Source

# Takes a call's path and its callee, and gives a function of the sizes and the arguments, or None to call it as it is.
Inliner = Callable[[CallPath, Any], Callable[..., Any] | None]

_Node = TypeVar("_Node", bound=ast.AST)

_SIZES = "@sizes"  # no name in the source can start with @
_OPERATORS = {
    ast.Add: arithmetic.add, ast.Sub: arithmetic.subtract, ast.Mult: arithmetic.multiply, ast.Div: arithmetic.divide,
    ast.FloorDiv: arithmetic.floor_divide, ast.Mod: arithmetic.mod, ast.Pow: arithmetic.power,
    ast.BitAnd: arithmetic.bitwise_and, ast.BitOr: arithmetic.bitwise_or, ast.BitXor: arithmetic.bitwise_xor,
    ast.LShift: arithmetic.left_shift, ast.RShift: arithmetic.right_shift, ast.Lt: arithmetic.less,
    ast.LtE: arithmetic.less_equal, ast.Gt: arithmetic.greater, ast.GtE: arithmetic.greater_equal,
    ast.Eq: arithmetic.equal, ast.NotEq: arithmetic.not_equal,
}  # fmt: skip
_HINTS = (functions.reads, functions.writes, functions.prefetch, functions.store_at, functions.atomic)


def _with_sizes(thing: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(thing, (tuple, list)) and not hasattr(thing, "_fields"):
        return tuple(_with_sizes(part, sizes) for part in thing)
    return annotations.evaluate(thing, sizes) if isinstance(thing, SizeExpr) else thing


def widening(fact: object) -> Callable[[Any], Any]:
    if isinstance(fact, tuple):
        parts = [widening(part) for part in fact]
        return lambda values: tuple(widen(value) for widen, value in zip(parts, values, strict=True))
    return arithmetic.widening(fact.dtype.numpy, fact.weak) if isinstance(fact, NumberFact) else lambda thing: thing


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _keep(name: str, value: ast.expr) -> ast.expr:
    return ast.NamedExpr(ast.Name(name, ast.Store()), value)


def _assigned(node: ast.AST) -> list[str]:
    return [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]


def _way_back(target: ast.expr, value: ast.expr) -> dict[ast.expr, int] | None:
    """The additions through which a local gets back into itself, each with the side on which it stands."""
    if isinstance(value, ast.BinOp) and isinstance(value.op, (ast.Add, ast.Sub)):
        for side, operand in enumerate((value.left, value.right)):
            if (way := _way_back(target, operand)) is not None:
                return way | {value: side}
    return {} if isinstance(value, ast.Name) and isinstance(target, ast.Name) and value.id == target.id else None


class _Rewriter:
    def __init__(self, source: Source, facts: Facts, path: CallPath, inliner: Inliner) -> None:
        self.source, self.facts, self.path, self.inliner = source, facts, path, inliner
        args = source.tree.args
        self.parameters = [arg.arg for arg in (*args.posonlyargs, *args.args, *args.kwonlyargs)]
        self.assignments = Counter([*self.parameters, *(name for stmt in source.tree.body for name in _assigned(stmt))])
        self.globals: dict[str, Any] = {RANGE: range, "__builtins__": builtins}  # numpy imports through these
        self.sized: dict[str, Any] = {}  # names from outside that stand for sizes
        self.declared: dict[str, Callable[[Any], Any]] = {}
        self.totals: dict[ast.expr, int] = {}

    def meaning(self, node: ast.expr) -> object:
        return self.facts.expressions.get((self.path, node))

    def refer(self, thing: object) -> ast.expr:
        name = f"@{len(self.globals)}"
        self.globals[name] = thing
        return _load(name)

    def apply(self, function: object, *args: ast.expr) -> ast.expr:
        return ast.Call(self.refer(function), list(args), [])

    def widened(self, node: ast.expr, new: ast.expr) -> ast.expr:
        return self.apply(widening(fact), new) if isinstance(fact := self.meaning(node), (NumberFact, tuple)) else new

    def function(self) -> FunctionType:
        tree = self.source.tree
        body = self.body(Hoister(self.meaning).body(tree.body))
        binding = [
            ast.Assign([ast.Name(name, ast.Store())], self.apply(_with_sizes, self.refer(thing), _load(_SIZES)))
            for name, thing in self.sized.items()
        ]
        arguments = ast.arguments([ast.arg(_SIZES)], list(map(ast.arg, self.parameters)), None, [], [], None, [])
        plain = changed(tree, args=arguments, body=binding + body, decorator_list=[], returns=None, type_params=[])
        module = ast.Module([_located(plain, tree)], [])
        (code,) = (
            c for c in compile(module, self.source.file, "exec", optimize=0).co_consts if isinstance(c, CodeType)
        )
        return FunctionType(code, self.globals)

    def body(self, body: Sequence[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for position, stmt in enumerate(body):
            if isinstance(stmt, ast.Expr) and callee_of(stmt, self.meaning) is functions.where:
                assert isinstance(stmt.value, ast.Call)
                guarded = ast.If(self.expression(stmt.value.args[0]), self.body(body[position + 1 :]), [])
                return [*result, ast.copy_location(guarded, stmt)]
            result += (new if hasattr(new, "lineno") else ast.copy_location(new, stmt) for new in self.statement(stmt))
        return result or [ast.Pass()]

    def statement(self, stmt: ast.stmt) -> list[ast.stmt]:
        match stmt:
            case ast.Assign(targets, value):
                return self.assignment(targets, value)
            case ast.AnnAssign(target, annotation, value):
                if isinstance(target, ast.Name) and (kind := _scalar_type(self.meaning(annotation))):
                    self.declared[target.id] = library.conversion(kind)
                return self.assignment([target], value) if value else []
            case ast.AugAssign():
                return self.augmented(stmt)
            case ast.Delete(targets):
                return [ast.Delete(list(map(self.target, targets)))]
            case ast.For(target, iterator, body, otherwise):
                self.assignments.update(_assigned(target) if self.holds_tuple(iterator) else ())
                iterator, body = self.expression(iterator), self.casts(target) + self.body(body)
                return [changed(stmt, iter=iterator, body=body, orelse=otherwise and self.body(otherwise))]
            case ast.If(test, body, otherwise) | ast.While(test, body, otherwise):
                test, body = self.expression(test), self.body(body)
                return [changed(stmt, test=test, body=body, orelse=otherwise and self.body(otherwise))]
            case ast.With(_, body):
                return self.body(body)
            case ast.Expr() if any(callee_of(stmt, self.meaning) is hint for hint in _HINTS):
                return []
            case ast.Expr(value) | ast.Return(ast.expr() as value):
                return [changed(stmt, value=self.expression(value))]
            case ast.Assert(test, message):
                return [changed(stmt, test=self.expression(test), msg=self.message(message or test))]
            case ast.Raise(ast.Call(kind, [message, *_])):
                return [ast.Raise(ast.Call(self.expression(kind), [self.message(message)], []), None)]
            case ast.Raise(ast.Call(kind) | (ast.expr() as kind)):
                return [ast.Raise(self.expression(kind), None)]
        return [stmt] if isinstance(stmt, (ast.Return, ast.Break, ast.Continue)) else []

    def holds_tuple(self, node: ast.expr) -> bool:
        """A loop over a tuple gives its variable the type that holds every item."""
        return isinstance(self.meaning(node), tuple) or any(map(self.holds_tuple, getattr(node, "args", ())))

    def is_array(self, node: ast.expr) -> bool:
        return isinstance(fact := self.meaning(node), ArrayFact) and fact.rank > 0

    def message(self, node: ast.expr) -> ast.expr:
        """Text that the parser did not read is quoted, never run."""
        return ast.Constant(text if isinstance(text := self.meaning(node), str) else ast.unparse(node))

    def casts(self, *targets: ast.expr) -> list[ast.stmt]:
        """An annotated local keeps its type."""
        names = [name for target in targets for name in _assigned(target) if name in self.declared]
        return [
            ast.Assign([ast.Name(name, ast.Store())], self.apply(self.declared[name], _load(name))) for name in names
        ]

    def assignment(self, targets: list[ast.expr], value: ast.expr) -> list[ast.stmt]:
        pairs = [(targets[0], value)]
        if isinstance(targets[0], ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(targets[0].elts, value.elts, strict=False))
        for target, part in pairs:
            self.totals |= _way_back(target, part) or {}
        return [ast.Assign(list(map(self.target, targets)), self.expression(value)), *self.casts(*targets)]

    def target(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Subscript) and isinstance(self.meaning(node.value), ContainerFact):
            return self.parts(node)
        if isinstance(node, ast.Subscript):
            return changed(
                node, value=self.apply(library.Cells, self.expression(node.value)), slice=self.index(node.slice)
            )
        return (
            changed(node, elts=list(map(self.target, node.elts))) if isinstance(node, (ast.Tuple, ast.List)) else node
        )

    def augmented(self, stmt: ast.AugAssign) -> list[ast.stmt]:
        target, operand = stmt.target, self.expression(stmt.value)
        operation: object = _OPERATORS.get(type(stmt.op))
        owner = target.value if isinstance(target, ast.Subscript) else target
        if isinstance(self.meaning(owner), ContainerFact):
            if not isinstance(target, ast.Subscript):
                return [changed(stmt, value=operand)]
            item = ast.Subscript(
                _keep("@items", self.expression(owner)), _keep("@key", self.expression(target.slice)), ast.Load()
            )
            return [
                ast.Assign(
                    [ast.Subscript(_load("@items"), _load("@key"), ast.Store())], self.apply(operation, item, operand)
                )
            ]
        if isinstance(target, ast.Name) and not isinstance(self.meaning(target), ArrayFact):
            current = self.name(target)
            if isinstance(self.meaning(target), tuple) or self.is_array(stmt.value):
                return [ast.Assign([target], ast.BinOp(current, stmt.op, operand))]
            if isinstance(stmt.op, (ast.Add, ast.Sub)):
                operation = partial(arithmetic.into_total, operation, 0)  # type: ignore[arg-type]
            if all(getattr(self.meaning(side), "constant", False) for side in (target, stmt.value)):
                operation = _OPERATORS[type(stmt.op)].on_constants
            return [ast.Assign([target], self.apply(operation, current, operand)), *self.casts(target)]
        if isinstance(target, ast.Subscript):
            array, index = self.expression(target.value), self.index(target.slice)
        else:
            array, index = self.expression(changed(target, ctx=ast.Load())), ast.Tuple([], ast.Load())
        current = ast.Subscript(_keep("@array", array), _keep("@index", index), ast.Load())
        cell = ast.Subscript(self.apply(library.Cells, _load("@array")), _load("@index"), ast.Store())
        if self.is_array(target):
            return [ast.Assign([cell], self.on_arrays(current, stmt.op, operand))]
        return [ast.Assign([cell], self.apply(operation, current, operand))]

    def on_arrays(self, left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
        is_power = isinstance(op, ast.Pow)
        return self.apply(arithmetic.array_power, left, right) if is_power else ast.BinOp(left, op, right)

    def index(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Tuple):
            return changed(node, elts=[part if _is_ellipsis(part) else self.index(part) for part in node.elts])
        fact, new = self.meaning(node), self.expression(node)
        if _is_ellipsis(node):
            return ast.Tuple([], ast.Load())
        if self.source.is_list(node):
            return self.apply(list, new)
        if isinstance(fact, NumberFact) and not fact.from_end:
            return self.apply(library.from_start, new)
        return self.apply(int, new) if isinstance(fact, NumberFact) and not fact.weak else new

    def name(self, node: ast.Name) -> ast.expr:
        name = node.id
        if self.assignments[name] > 1 and isinstance(self.meaning(node), NumberFact):
            return self.widened(node, _load(name))
        if not self.assignments[name] and self.meaning(node) is not None and name in self.source.names:
            thing = self.source.names[name]
            (self.sized if isinstance(thing, (SizeExpr, tuple, list)) else self.globals)[name] = thing
        elif name in self.source.names:
            self.globals[name] = self.source.names[name]
        return _load(name)

    def expression(self, node: ast.expr) -> ast.expr:
        new = self._expression(node)
        return ast.copy_location(new, node) if hasattr(node, "lineno") and new is not node else new

    def _expression(self, node: ast.expr) -> ast.expr:
        fact = self.meaning(node)
        match node:
            case ast.Attribute() if isinstance(fact, ElementType):
                return self.refer(fact)
            case ast.Name(ctx=ast.Store()):  # in a comprehension
                return node
            case ast.Name():
                return self.name(node)
            case ast.Subscript(owner, index) if isinstance(self.meaning(owner), ArrayFact):
                return changed(node, value=self.expression(owner), slice=self.index(index))
            case ast.Subscript(owner, index) if isinstance(self.meaning(owner), tuple):
                return self.widened(node, changed(node, value=self.expression(owner), slice=self.index(index)))
            case ast.Attribute() | ast.Subscript() if isinstance(fact, (NumberFact, tuple)):
                return self.apply(_with_sizes, self.parts(node), _load(_SIZES))
            case ast.BinOp(left, op, right) if isinstance(fact, NumberFact) and type(op) in _OPERATORS:
                return self.binary(node, left, op, right)
            case ast.BinOp(left, op, right) if self.is_array(node):
                return self.on_arrays(self.expression(left), op, self.expression(right))
            case ast.UnaryOp(ast.USub() | ast.Invert() as op, operand) if not getattr(fact, "constant", False):
                unary = arithmetic.negative if isinstance(op, ast.USub) else arithmetic.invert
                return self.apply(unary, self.expression(operand))
            case ast.Compare() if self.is_array(node):
                return self.parts(node)
            case ast.List() | ast.Dict() | ast.ListComp() | ast.BinOp() if isinstance(fact, ContainerFact):
                return self.apply(partial(containers.made, fact.type), self.parts(node))
            case ast.Compare(ops=[op]) if type(op) in _OPERATORS:
                return self.comparisons(node)
            case ast.Compare():
                return self.widened(node, self.comparisons(node))
            case ast.IfExp() | ast.BoolOp():
                return self.widened(node, self.parts(node))
            case ast.List(elements):
                return ast.Tuple(list(map(self.expression, elements)), ast.Load())
            case ast.Call():
                return self.call(node)
        return self.parts(node)

    def parts(self, node: _Node) -> _Node:
        """The same node, with the expressions below it rewritten."""
        fields: dict[str, object] = {}
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.expr):
                fields[field] = self.expression(value)
            elif isinstance(value, list):
                fields[field] = [self.expression(x) if isinstance(x, ast.expr) else self.parts(x) for x in value]
        return changed(node, **fields)

    def binary(self, node: ast.expr, left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
        fact, operator, first = self.meaning(node), _OPERATORS[type(op)], self.expression(left)
        assert isinstance(fact, NumberFact)
        if isinstance(op, ast.Pow) and fact.weak and fact.dtype.is_float:  # as in `n ** -1`
            first = self.apply(float, first)
        if node in self.totals and not fact.constant:
            return self.apply(
                partial(arithmetic.into_total, operator, self.totals[node]), first, self.expression(right)
            )
        return self.apply(operator.on_constants if fact.constant else operator, first, self.expression(right))

    def comparisons(self, node: ast.Compare) -> ast.expr:
        tests, left, before = [], self.expression(node.left), node.left
        for op, other in zip(node.ops, node.comparators, strict=True):
            right, saved = self.expression(other), f"@operand{id(other)}"
            right = right if other is node.comparators[-1] else _keep(saved, right)
            sides = [self.meaning(before), self.meaning(other)]
            if type(op) in _OPERATORS and all(isinstance(side, (NumberFact, ArrayFact)) for side in sides):
                tests.append(self.apply(_OPERATORS[type(op)], left, right))
            elif any(isinstance(side, ElementType) for side in sides) and isinstance(op, (ast.Eq, ast.NotEq)):
                tests.append(ast.Compare(self.apply(as_dtype, left), [op], [self.apply(as_dtype, right)]))
            else:
                tests.append(ast.Compare(left, [op], [right]))
            left, before = _load(saved), other
        return tests[0] if len(tests) == 1 else ast.BoolOp(ast.And(), tests)

    def call(self, node: ast.Call) -> ast.expr:
        callee, fact = self.meaning(node.func), self.meaning(node)
        if isinstance(fact, ContainerFact) and _makes_container(maker := getattr(callee, "__self__", callee)):
            return self.apply(
                partial(containers.made, fact.type), *map(self.expression, node.args if maker is callee else ())
            )
        if isinstance(fact, ContainerFact) and callee is sorted:
            return self.apply(partial(containers.made_in_order, fact.type), *map(self.expression, node.args))
        if callee is np.dtype or callee is np.result_type:
            return self.refer(fact)
        if self.is_array(node) and (on_arrays := library.on_arrays(callee)):
            return changed(self.parts(node), func=self.refer(on_arrays))
        if (callee is elementwise.if_then_else or callee is np.where) and len(node.args) == 3:
            return self.widened(node, ast.IfExp(*map(self.expression, node.args)))
        if callee is pow:
            return self.binary(node, node.args[0], ast.Pow(), node.args[1])
        new = self.parts(node)
        if replacement := library.replacement(callee):
            return changed(new, func=self.refer(replacement))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "astype":
            return changed(new, func=self.refer(elementwise.cast), args=[self.expression(node.func.value), *new.args])
        if isinstance(node.func, ast.Attribute) and node.func.attr == "argsort":
            return self.apply(library.replacement(np.argsort), self.expression(node.func.value))
        if inlined := self.inliner((*self.path, node), callee):
            return self.widened(node, changed(new, func=self.refer(inlined), args=[_load(_SIZES), *new.args]))
        return self.widened(node, new) if isinstance(fact, NumberFact) else new


def _makes_container(callee: object) -> bool:
    return is_container_class(callee) or callee is list or callee is dict


def _is_ellipsis(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is ...


def _scalar_type(annotation: object) -> object:
    is_type = isinstance(annotation, (ElementType, type, str, np.dtype))
    return annotation if is_type and not is_container_class(annotation) else None


def _located(node: Any, place: Any) -> Any:
    """A copy in which every new node has the position of its parent. Shared nodes may have several parents."""
    if isinstance(node, list):
        return [_located(part, place) for part in node]
    if not isinstance(node, ast.AST):
        return node
    place = node if hasattr(node, "lineno") else place
    fields = {field: _located(value, place) for field, value in ast.iter_fields(node)}
    return ast.copy_location(changed(node, **fields), place)


def rewritten(source: Source, facts: Facts, path: CallPath, inliner: Inliner) -> FunctionType:
    """A function of the sizes by name, and then of every parameter."""
    return _Rewriter(source, facts, path, inliner).function()
