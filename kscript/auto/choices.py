"""What the rules may ask: a few questions about sizes, which make the size classes, and knobs for the tuner."""

from collections.abc import Callable, Mapping, Sequence

from kscript.arith.intervals import Context
from kscript.arith.poly import Poly

Answer = Callable[[Poly], bool | None]  # whether a polynomial over sizes is not negative; None for usual sizes


class Choices:
    """Up to `questions` are answered, and `knobs` override the rules' defaults by name."""

    def __init__(self, known: Context, answer: Answer, questions: int, knobs: Mapping[str, int] | None = None) -> None:
        self._known, self._answer, self._questions, self._knobs = known, answer, questions, knobs or {}
        self.answers: list[bool] = []
        self.facts: list[Poly] = []
        self.offered: dict[str, tuple[int, ...]] = {}

    def at_least(self, size: Poly, threshold: int, usually: bool = True) -> bool:
        """Whether `size` reaches `threshold`. The answer only ever affects speed."""
        claim = size - threshold
        if self._known.proves(claim) or self._known.proves(-claim - 1):
            return self._known.proves(claim)
        if len(self.answers) == self._questions or not size.is_fixed:
            return usually
        answer = self._answer(claim)
        self.answers.append(usually if answer is None else answer)
        self.facts.append(claim if self.answers[-1] else -claim - 1)
        self._known = self._known.with_facts(self.facts[-1:])
        return self.answers[-1]

    def knob(self, name: str, default: int, options: Sequence[int]) -> int:
        """`offered` lists each knob's values, the default first."""
        self.offered[name] = tuple(dict.fromkeys((default, *options)))
        return self._knobs.get(name, default)
