"""Giving each local and temporary an `Allocate` around just the statements that use it."""

from collections import Counter
from collections.abc import Sequence

from kscript.errors import KernelError
from kscript.ir.nodes import Allocate, Body, Buffer, For, Load, Prefetch, Stmt, Store
from kscript.ir.traverse import bodies, expressions, has_fixed_shape, map_bodies, subexpressions


def _is_declaration(stmt: Stmt) -> bool:
    return isinstance(stmt, Allocate) and not stmt.body


def _own_buffers(stmt: Stmt) -> list[Buffer]:
    roots = stmt.buffer.shape if isinstance(stmt, Allocate) else expressions(stmt)
    found = [expr.buffer for expr in subexpressions(*roots) if isinstance(expr, Load)]
    if isinstance(stmt, (Store, Prefetch, Allocate)):
        found.append(stmt.buffer)
    return [*found, *stmt.stores] if isinstance(stmt, For) else found


class _Placer:
    def __init__(self, owned: set[Buffer]) -> None:
        self._owned = owned
        self._used: dict[Stmt, list[dict[Buffer, None]]] = {}

    def _uses(self, stmt: Stmt) -> list[dict[Buffer, None]]:
        """The buffers in the statement itself, and then those in each of its bodies, in order of appearance."""
        if stmt not in self._used:
            inner = [
                {buffer: None for part in body for group in self._uses(part) for buffer in group}
                for body in bodies(stmt)
            ]
            self._used[stmt] = [dict.fromkeys(filter(self._owned.__contains__, _own_buffers(stmt))), *inner]
        return self._used[stmt]

    def place(self, body: Body, unplaced: set[Buffer]) -> Body:
        first: dict[Buffer, int] = {}
        last: dict[Buffer, int] = {}
        counts: Counter[Buffer] = Counter()
        for position, stmt in enumerate(body):
            for level, group in enumerate(self._uses(stmt)):
                for buffer in filter(unplaced.__contains__, group):
                    first.setdefault(buffer, position)
                    last[buffer] = position
                    counts[buffer] += 1 if level else 2
        deeper = {buffer for buffer, count in counts.items() if count == 1}
        opening: dict[int, list[Buffer]] = {}
        for buffer, position in first.items():
            if buffer not in deeper:
                _check_shape_is_known(buffer, body[position])
                opening.setdefault(position, []).append(buffer)
        inner = [map_bodies(stmt, lambda part: self.place(part, deeper)) for stmt in body]
        return _wrap(inner, opening, last)


def _check_shape_is_known(buffer: Buffer, first_user: Stmt) -> None:
    if buffer.shape and not _is_declaration(first_user) and not has_fixed_shape(buffer):
        raise KernelError(
            f"{buffer.name} is used outside the loop or branch that gives it its shape",
            hint=f"Make {buffer.name} before that loop or branch.",
        )


def _wrap(body: Sequence[Stmt], opening: dict[int, list[Buffer]], last: dict[Buffer, int]) -> Body:
    open_buffers: list[Buffer] = []
    levels: list[list[Stmt]] = [[]]
    for position, stmt in enumerate(body):
        for buffer in opening.get(position, ()):
            open_buffers.append(buffer)
            levels.append([])
        if not _is_declaration(stmt):
            levels[-1].append(stmt)
        while open_buffers and last[open_buffers[-1]] <= position:
            buffer, inner = open_buffers.pop(), levels.pop()
            levels[-1] += [Allocate(buffer, tuple(inner))] if inner else []
    return tuple(levels[0])


def place_allocations(body: Body, owned: set[Buffer]) -> Body:
    """An `Allocate` without a body marks where a temporary was made. Those of buffers not in `owned` are dropped."""
    return _Placer(owned).place(body, owned)
