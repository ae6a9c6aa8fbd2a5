"""Moves each `with ks.init():` in front of the outermost loop that feeds a reduction axis of its block.

The tree that comes out shares its expressions with the one that goes in, which stays as it is.
"""

import ast
import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from kscript.script import functions

Meaning: TypeAlias = Callable[[ast.expr], object]
_Node = TypeVar("_Node", bound=ast.AST)

RANGE = "@range"  # the name under which the new loops look for `range`
_AXES: dict[int, str] = {
    id(functions.axis.spatial): "S",
    id(functions.axis.reduce): "R",
    id(functions.axis.ordered): "O",
}


@dataclass(frozen=True, slots=True, eq=False)
class _Local:
    """`kind` is the letter of an axis, and `extent` is its own unless it takes a loop's."""

    target: ast.expr
    value: ast.expr
    kind: str = ""
    extent: ast.expr | None = None


@dataclass(frozen=True, slots=True, eq=False)
class _Condition:
    test: ast.expr


_Step: TypeAlias = ast.For | _Local | _Condition  # what lies on the way down to an init


def changed(node: _Node, **fields: object) -> _Node:
    """A shallow copy with some fields replaced."""
    result = copy.copy(node)
    vars(result).update(fields)
    return result


def callee_of(node: ast.AST, meaning: Meaning) -> object:
    """The function that a call, a call statement or a `with` names."""
    match node:
        case ast.Call(func):
            return meaning(func)
        case ast.With([ast.withitem(value)]) | ast.Expr(value):
            return callee_of(value, meaning)
    return None


def _names(*nodes: ast.AST) -> set[str]:
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def _conditions(test: ast.expr) -> list[_Step]:
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And):
        return [part for value in test.values for part in _conditions(value)]
    return [_Condition(test)]


def _elements(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, (ast.Tuple, ast.List)) else [node]


def _arguments(call: ast.Call, *parameters: str) -> dict[str, ast.expr]:
    return dict(zip(parameters, call.args, strict=False)) | {str(word.arg): word.value for word in call.keywords}


def _nth(nodes: list[ast.expr], n: int, count: int) -> ast.expr:
    if len(nodes) == count and not any(isinstance(node, ast.Starred) for node in nodes):
        return nodes[n]
    return ast.Subscript(ast.Tuple(nodes, ast.Load()), ast.Constant(n), ast.Load())


def _counting(loop: ast.For, target: ast.expr, extent: ast.expr, body: list[ast.stmt]) -> ast.For:
    return changed(loop, target=target, iter=ast.Call(ast.Name(RANGE, ast.Load()), [extent], []), body=body, orelse=[])


class Hoister:
    def __init__(self, meaning: Meaning) -> None:
        self._meaning = meaning
        self._inits: dict[ast.stmt, list[ast.stmt]] = {}

    def _calls(self, node: ast.AST, function: object) -> bool:
        return callee_of(node, self._meaning) is function

    def body(self, body: Sequence[ast.stmt], path: Sequence[_Step] = ()) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        for stmt in body:
            if isinstance(stmt, ast.Assign | ast.AnnAssign):
                path = [*path, *self._locals(stmt, path)]
            if not any(self._calls(node, functions.init) for node in ast.walk(stmt)):
                result.append(stmt)
            elif isinstance(stmt, ast.With) and self._calls(stmt, functions.init):
                others = [other for other in body if other is not stmt]
                result += self._hoist(stmt, others, path)
            else:
                stmt = self._nested_grid(stmt)
                new = self._compound(stmt, path)
                result += [*self._inits.pop(stmt, ()), new]
        return result or [ast.Pass()]

    def _compound(self, stmt: ast.stmt, path: Sequence[_Step]) -> ast.stmt:
        match stmt:
            case ast.For():
                return changed(stmt, body=self.body(stmt.body, [*path, stmt]), orelse=self.body(stmt.orelse, path))
            case ast.If(test, then, otherwise):
                then = self.body(then, [*path, *_conditions(test)])
                otherwise = self.body(otherwise, [*path, _Condition(ast.UnaryOp(ast.Not(), test))])
                return changed(stmt, body=then, orelse=otherwise)
            case ast.With() | ast.While():
                return changed(stmt, body=self.body(stmt.body, path))
        return stmt

    def _nested_grid(self, stmt: ast.stmt) -> ast.stmt:
        """An init may belong between two loops of a grid."""
        if not (
            isinstance(stmt, ast.For) and isinstance(stmt.iter, ast.Call) and self._calls(stmt.iter, functions.grid)
        ):
            return stmt
        body, targets = stmt.body, _elements(stmt.target)
        for n, target in reversed(list(enumerate(targets))):
            body = [_counting(stmt, target, _nth(stmt.iter.args, n, len(targets)), body)]
        return changed(body[0], orelse=stmt.orelse)

    def _locals(self, stmt: ast.Assign | ast.AnnAssign, path: Sequence[_Step]) -> Iterator[_Local]:
        """One for each name, so that `vi, vk = ks.axis.remap("SR", [i, k])` can be taken apart."""
        target, value = stmt.targets[0] if isinstance(stmt, ast.Assign) else stmt.target, stmt.value
        targets = _elements(target)
        if value is None or not all(isinstance(part, ast.Name) for part in targets):
            return
        if isinstance(value, ast.Call) and self._calls(value, functions.axis.remap):
            given = _arguments(value, "kinds", "loops")
            loops, kinds = given["loops"], str(self._meaning(given["kinds"]))
            for step in reversed(path):
                if isinstance(loops, ast.Name) and isinstance(step, _Local) and _names(step.target) == {loops.id}:
                    loops = step.value
            for n, part in enumerate(targets):
                yield _Local(part, _nth(_elements(loops), n, len(kinds)), kinds[n])
        elif isinstance(value, ast.Call) and (kind := _AXES.get(id(self._meaning(value.func)))):
            given = _arguments(value, "extent", "value")
            yield _Local(target, given["value"], kind, given["extent"])
        elif len(targets) == len(_elements(value)):
            yield from map(_Local, targets, _elements(value))
        else:
            yield _Local(target, value)

    def _feeding(self, names: set[str], path: Sequence[_Step], axes: Sequence[_Local] = ()) -> set[ast.expr]:
        """The targets of the loops and locals from which `names` and `axes` are computed."""
        found, names = set(), set(names)
        for step in reversed(path):
            if isinstance(step, _Condition):
                continue
            hit = [part for part in _elements(step.target) if _names(part) & names or step in axes]
            found.update(hit)
            names -= _names(step.target)
            if hit and isinstance(step, _Local):
                names |= _names(step.value)
            elif hit and isinstance(step, ast.For) and self._calls(step.iter, functions.unravel):
                assert isinstance(step.iter, ast.Call)
                names |= _names(step.iter.args[0])
        return found

    def _hoist(self, init: ast.With, others: Sequence[ast.stmt], path: Sequence[_Step]) -> list[ast.stmt]:
        """Files the init under the loop that it goes in front of, and gives what stays in its place."""
        used = self._feeding(_names(*init.body), path)
        own = {node for stmt in others for node in ast.walk(stmt)}
        axes = [step for step in path if isinstance(step, _Local) and step.kind and step.target in own]
        along = [axis for axis in axes if axis.kind == "R"]
        targets = {part for step in path if isinstance(step, ast.For) for part in _elements(step.target)}
        reducing = self._feeding(set(), path, along) if axes else targets - used
        loops = [step for step in path if isinstance(step, ast.For) and reducing.intersection(_elements(step.target))]
        if not loops:
            return init.body
        calls = [node.value for node in others if isinstance(node, ast.Expr) and self._calls(node, functions.where)]
        guards = [part for call in calls if isinstance(call, ast.Call) for part in _conditions(call.args[0])]
        kept, missing = self._without(reducing, [*path[path.index(loops[0]) :], *guards])
        needed = [*init.body, *(step.iter for step in kept if isinstance(step, ast.For))]
        if not missing & _names(*needed):
            self._inits.setdefault(loops[0], []).extend(_nest(kept, init))
            return []
        # One loop both reduces and picks the cell, as in `f // K` and `f % K`, so the init runs at the first step.
        steps = [(axis.target, self._start(axis, path)) for axis in along]
        firsts = [ast.Compare(changed(name, ctx=ast.Load()), [ast.Eq()], [start]) for name, start in steps]
        return _nest(list(map(_Condition, firsts)), init)

    def _start(self, axis: _Local, path: Sequence[_Step]) -> ast.expr:
        if axis.extent is not None:
            return _elements(axis.extent)[0] if isinstance(axis.extent, ast.Tuple) else ast.Constant(0)
        loop = [step for step in path if isinstance(step, ast.For) and _names(axis.value) <= _names(step.target)][-1]
        bounds = [arg for arg in getattr(loop.iter, "args", ()) if not isinstance(self._meaning(arg), str)]
        return bounds[0] if len(bounds) > 1 and not self._calls(loop.iter, functions.unravel) else ast.Constant(0)

    def _without(self, reducing: set[ast.expr], steps: Sequence[_Step]) -> tuple[list[_Step], set[str]]:
        """The steps that do not depend on the reducing loops, and the names that are then missing."""
        kept: list[_Step] = []
        missing: set[str] = set()
        for step in steps:
            if isinstance(step, ast.For) and (parts := reducing.intersection(_elements(step.target))):
                kept += self._other_parts(step, reducing)
                missing |= _names(*parts)
            elif isinstance(step, _Local) and missing & _names(step.value):
                missing |= _names(step.target)
            elif not (isinstance(step, _Condition) and missing & _names(step.test)):
                kept.append(step)
        return kept, missing

    def _other_parts(self, loop: ast.For, reducing: set[ast.expr]) -> Iterator[ast.For]:
        """Of loops that were fused, those that do not reduce run on their own."""
        targets = _elements(loop.target)
        for n, target in enumerate(targets):
            if target not in reducing and isinstance(loop.iter, ast.Call):
                yield _counting(loop, target, _nth(loop.iter.args, n + 1, len(targets) + 1), [])


def _nest(steps: Sequence[_Step], init: ast.With) -> list[ast.stmt]:
    body = init.body
    for step in reversed(steps):
        match step:
            case ast.For():
                body = [changed(step, body=body, orelse=[])]
            case _Condition(test):
                body = [ast.copy_location(ast.If(test, body, []), init)]
            case _Local(target, value) if _names(target) & _names(*body):
                body = [ast.copy_location(ast.Assign([target], value), target), *body]
    return body
