"""Jumps out of several statements at once, such as an early return, rewritten as branches, flags and breaks."""

from collections.abc import Sequence
from dataclasses import replace

from kscript.ir.build import FALSE, TRUE
from kscript.ir.dtypes import BOOL
from kscript.ir.nodes import Body, Buffer, For, If, Jump, Load, Stmt, Store, Unary, Unravel, While
from kscript.ir.traverse import map_bodies, statements
from kscript.script.parser.context import Context


class _Resolver:
    def __init__(self, jump: Jump, flag: Buffer) -> None:
        self.jump = jump
        self.flag = flag
        self.flag_is_used = False

    def _may_jump(self, stmt: Stmt) -> bool:
        return any(inner is self.jump for inner in statements([stmt]))

    def _always_jumps(self, body: Body) -> bool:
        last = body[-1] if body else None
        return last is self.jump or (isinstance(last, If) and all(map(self._always_jumps, (last.then, last.otherwise))))

    def _unless_jumped(self, rest: Body) -> Body:
        return (If(Unary("not", Load(self.flag, ())), rest),) if rest else ()

    def at_end(self, body: Sequence[Stmt]) -> Body:
        """Rewrite statements after which nothing runs. Where a branch can take the rest, no flag is needed."""
        for position, stmt in enumerate(body):
            if not self._may_jump(stmt):
                continue
            before, rest = tuple(body[:position]), tuple(body[position + 1 :])
            if stmt is self.jump:
                return before
            if isinstance(stmt, If) and (not rest or any(map(self._always_jumps, (stmt.then, stmt.otherwise)))):
                sides = [side if self._always_jumps(side) else side + rest for side in (stmt.then, stmt.otherwise)]
                return (*before, If(stmt.condition, self.at_end(sides[0]), self.at_end(sides[1])))
            return (*before, *self._with_flag([stmt], in_loop=False), *self._unless_jumped(self.at_end(rest)))
        return tuple(body)

    def _with_flag(self, body: Sequence[Stmt], in_loop: bool) -> Body:
        self.flag_is_used = True
        result: list[Stmt] = []
        for position, stmt in enumerate(body):
            if stmt is self.jump:
                return (*result, Store(self.flag, (), TRUE), *([Jump("break")] if in_loop else []))
            if not self._may_jump(stmt):
                result.append(stmt)
                continue
            if isinstance(stmt, (For, While, Unravel)):
                result.append(replace(stmt, body=self._with_flag(stmt.body, in_loop=True)))
                result += [If(Load(self.flag, ()), (Jump("break"),))] if in_loop else []
            else:
                result.append(map_bodies(stmt, lambda inner: self._with_flag(inner, in_loop)))
            if not in_loop:
                return (*result, *self._unless_jumped(self._with_flag(body[position + 1 :], in_loop)))
        return tuple(result)


def resolve_jumps(context: Context, body: Sequence[Stmt], jump: Jump, flag_name: str) -> Body:
    """Make the very node `jump` skip all the rest of `body`."""
    resolver = _Resolver(jump, context.new_scalar(flag_name, BOOL))
    result = resolver.at_end(body)
    return (Store(resolver.flag, (), FALSE), *result) if resolver.flag_is_used else result
