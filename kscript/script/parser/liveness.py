"""Which names may still be read after each statement, before they are assigned again."""

import ast
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

Live: TypeAlias = frozenset[str]


def _names(node: ast.AST, use: type[ast.expr_context] = ast.Load) -> Live:
    return frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, use))


class _Liveness:
    def __init__(self) -> None:
        self.after: dict[ast.stmt, Live] = {}
        self.heads: dict[ast.stmt, Live] = {}  # at the start of each iteration, as far as earlier passes found

    def before(self, body: Sequence[ast.stmt], live: Live, jumps: Mapping[type, Live]) -> Live:
        for stmt in reversed(body):
            self.after[stmt] = live
            live = self._before(stmt, live, jumps)
        return live

    def _before(self, stmt: ast.stmt, live: Live, jumps: Mapping[type, Live]) -> Live:
        match stmt:
            case ast.If(test, then, otherwise):
                return _names(test) | self.before(then, live, jumps) | self.before(otherwise, live, jumps)
            case ast.For(iter=header) | ast.While(test=header):
                head = self.heads.get(stmt, frozenset())
                inside = self.before(stmt.body, head, {ast.Break: live, ast.Continue: head})
                assigned = _names(stmt.target, ast.Store) if isinstance(stmt, ast.For) else frozenset()
                self.heads[stmt] = _names(header) | (inside - assigned) | self.before(stmt.orelse, live, jumps)
                return self.heads[stmt]
            case ast.With(_, body):  # a guard may skip it
                return live | self.before(body, live, jumps)
            case ast.Assign(targets):
                return _names(stmt) | live.difference(*(_names(target, ast.Store) for target in targets))
            case ast.AugAssign(target):
                return _names(stmt) | _names(target, ast.Store) | live
            case ast.Return():
                return _names(stmt)
        return jumps.get(type(stmt), _names(stmt) | live)


@lru_cache(maxsize=64)
def live_after(function: ast.FunctionDef) -> Mapping[ast.stmt, Live]:
    liveness, heads = _Liveness(), None
    while heads != liveness.heads:
        heads = dict(liveness.heads)
        liveness.before(function.body, frozenset(), {})
    return liveness.after
