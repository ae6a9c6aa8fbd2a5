"""What a trace took for granted about its symbolic sizes, and so which other sizes it serves."""

from collections.abc import Iterator, Mapping, Sequence

from kscript.arith.convert import to_condition, to_expr
from kscript.arith.intervals import Context
from kscript.arith.poly import Poly
from kscript.ir.build import ZERO
from kscript.ir.nodes import Compare, Expr, Var
from kscript.ops.sizes import Dim, Judge, Size, as_dim


def value_at(size: Poly, lengths: Mapping[Var, int]) -> int:
    value = size.substitute({var: Poly.of(lengths[var]) for var in size.variables}).constant
    assert value is not None
    return value


class Assumptions(Judge):
    """While open, it answers as the example's sizes do and notes each answer. Once closed, it repeats its notes."""

    def __init__(self) -> None:
        self.example: dict[Var, int] = {}
        self.is_open = True
        self._replaced: dict[Var, Poly] = {}
        self._zero: list[Poly] = []
        self._nonzero: list[Poly] = []
        self._facts: list[Poly] = []

    def new_size(self, length: int) -> Poly:
        var = Var(f"n{len(self.example)}", role="size")
        self.example[var] = length
        return Poly.of(var)

    def resolved(self, size: Size) -> Dim:
        return as_dim(size.poly.substitute(self._replaced))

    def _current(self, notes: Sequence[Poly]) -> list[Poly]:
        return list(dict.fromkeys(note.substitute(self._replaced) for note in notes))

    def _note_zero(self, gap: Poly) -> None:
        """Where a size can be written in terms of the others, it is, so that the kernels have fewer."""
        for var in reversed(self.example):
            match gap.linear_in(var):
                case (Poly(constant=1 | -1 as sign), rest) if var in gap.variables:
                    change = {var: rest * -sign}
                    self._replaced = {old: new.substitute(change) for old, new in self._replaced.items()} | change
                    return
        self._zero.append(gap)

    def equal(self, left: Poly, right: Poly) -> bool:
        gap = (left - right).substitute(self._replaced)
        if gap.constant is not None:
            return gap.constant == 0
        if not {gap, -gap}.isdisjoint(self._current(self._zero)):
            return True
        if not self.is_open:
            return False
        if value_at(gap, self.example):
            self._nonzero.append(gap)
            return False
        self._note_zero(gap)
        return True

    def holds(self, fact: Poly) -> bool:
        fact, facts = fact.substitute(self._replaced), self._current(self._facts)
        if fact in facts or Context().with_facts(facts).proves(fact):
            return True
        if not self.is_open:
            return False
        is_true = value_at(fact, self.example) >= 0
        self._facts.append(fact if is_true else -fact - 1)
        return is_true

    def value(self, size: Poly) -> int:
        value = value_at(size, self.example)
        return value if self.equal(size, Poly.of(value)) else super().value(size)

    def admits(self, lengths: Mapping[Var, int]) -> bool:
        gaps = [*self._zero, *(size - Poly.of(var) for var, size in self._replaced.items())]
        return (
            not any(value_at(gap, lengths) for gap in gaps)
            and all(value_at(gap, lengths) for gap in self._nonzero)
            and all(value_at(fact, lengths) >= 0 for fact in self._facts)
        )

    def conditions(self) -> Iterator[Expr]:
        """The notes that the shapes of the inputs do not already express."""
        yield from (Compare("eq", to_expr(gap), ZERO) for gap in self._current(self._zero) if gap.constant is None)
        yield from (Compare("ne", to_expr(gap), ZERO) for gap in self._current(self._nonzero) if gap.constant is None)
        yield from (to_condition(fact) for fact in self._current(self._facts) if fact.constant is None)
