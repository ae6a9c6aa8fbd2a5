"""What is known about integers at the statement being translated, for the bounds of slices."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeAlias

from kscript.arith import intervals
from kscript.arith.convert import to_expr, to_poly
from kscript.arith.poly import Poly
from kscript.arith.simplify import simplify
from kscript.ir.nodes import Compare, Expr, Var
from kscript.ir.traverse import is_fixed

Assumption: TypeAlias = tuple[Var, Expr, Expr] | Expr  # a loop variable with its bounds, or a condition


class Knowledge:
    def __init__(self) -> None:
        self._assumptions: list[Assumption] = []

    @contextmanager
    def assuming(self, *assumptions: Assumption) -> Iterator[None]:
        outer = len(self._assumptions)
        self._assumptions += assumptions
        yield
        del self._assumptions[outer:]

    def reached_when(self, levels: int) -> list[Expr] | None:
        """Conditions on sizes under which this place is reached, if `levels` loops and branches say all of that."""
        conditions = [Compare("lt", *each[1:]) if isinstance(each, tuple) else each for each in self._assumptions]
        return conditions if len(conditions) == levels and is_fixed(*conditions) else None

    def _here(self) -> intervals.Context:
        """Few kernels ask, so this is built only when one does."""
        known = intervals.Context()
        for assumption in self._assumptions:
            if isinstance(assumption, tuple):
                known = known.with_range(assumption[0], to_poly(assumption[1]), to_poly(assumption[2]))
            else:
                known = known.assuming(assumption)
        return known

    def proves(self, *claims: Poly) -> bool:
        """Whether none of `claims` can be negative."""
        return self._here().proves(*claims)

    def simple(self, poly: Poly) -> Expr:
        return to_expr(simplify(poly, self._here()))

    def is_within(self, index: Expr, size: Expr) -> bool:
        return self.proves(to_poly(index), to_poly(size) - 1 - to_poly(index))
