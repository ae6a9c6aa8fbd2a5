"""Running one case and deciding whether it fails."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kscript.ir.nodes import Buffer
from kscript.testing.bounded import Array
from kscript.testing.cases import MAX_WORK, Case, CaseMaker
from kscript.testing.compare import Standard, Verdict
from kscript.testing.evaluate import Evaluation, Invalid, ReadsUnwritten, TooLong
from kscript.testing.oracles import Expected, NoAnswer, ReferenceOracle, SourceOracle
from kscript.testing.plans import Plan
from kscript.testing.subject import Misbehaved, Runner, run


@dataclass(frozen=True, slots=True)
class Trial:
    """A case with its right results. `evaluation` bounds their rounding, unless the case is too large for that."""

    case: Case
    expected: Expected
    evaluation: Evaluation | ReadsUnwritten | None


@dataclass(frozen=True, slots=True)
class Difference:
    buffer: Buffer
    got: Array
    verdict: Verdict

    @property
    def first(self) -> tuple[int, ...]:
        return tuple(int(n) for n in np.argwhere(self.verdict.wrong)[0])


@dataclass(frozen=True, slots=True)
class Failure:
    """`what` is a differing result, or else a sentence, which an `assertion` in Python may show."""

    case: Case
    runner: Runner
    what: Difference | str
    assertion: str = ""


class Trials:
    """`evidence` counts the cases in which a result that could have been wrong was right."""

    def __init__(self, maker: CaseMaker, oracle: SourceOracle | ReferenceOracle) -> None:
        self.maker, self.domain, self.oracle = maker, maker.domain, oracle
        self.standard = Standard(maker.domain, oracle)
        self.evidence = 0

    def prepare(self, case: Case, evaluation: Evaluation | ReadsUnwritten | None) -> Trial:
        """Raises `NoAnswer` where the reference has none."""
        if isinstance(evaluation, ReadsUnwritten):
            return Trial(case, self.oracle.expect(case, 0), evaluation)
        expected = self.oracle.expect(case, np.inf if evaluation is None else evaluation.work)
        if evaluation is not None and (freedom := self.standard.freedom(expected)) != evaluation.freedom:
            evaluation = self.maker.evaluate(case, freedom, evaluation.work)
        return Trial(case, expected, evaluation)

    def planned(self, plan: Plan) -> Trial:
        """Raises `Invalid` or `NoAnswer`. Sizes that only outputs have are taken from the reference's answer."""
        freedom = self.standard.freedom()
        case, evaluation = self.maker.make(plan, freedom)
        try:
            return self.prepare(case, evaluation)
        except NoAnswer as error:
            if not error.sizes or any(size in self.maker.choices.sizes for size in error.sizes):
                raise
            sizes = {size: int(case.scalars[size][0]) for size in plan.sizes} | dict(error.sizes)
            return self.prepare(*self.maker.make(replace(plan, sizes=sizes), freedom))

    def failure(self, trial: Trial, runners: Sequence[Runner]) -> Failure | None:
        case, expected, evaluation = trial.case, trial.expected, trial.evaluation
        if isinstance(evaluation, ReadsUnwritten):
            return Failure(case, runners[0], f"{evaluation}.")
        is_evidence, passed = False, set()  # the runners mostly agree to the bit
        for runner in runners:
            try:
                arrays = run(runner, self.domain, case)
            except Misbehaved as error:
                return Failure(case, runner, str(error))
            for buffer, answer in expected.arrays.items():
                if self.domain.is_column(buffer) and evaluation is not None and evaluation.is_undecided:
                    continue  # Rounding could change even its length.
                if (got := arrays[buffer]).shape != answer.shape:
                    shapes = f"{buffer.name} has the shape {got.shape}, but {self.oracle.name} gives {answer.shape}."
                    return Failure(case, runner, shapes, f"assert np.shape({buffer.name}) == {answer.shape}")
                if (bits := (buffer, got.dtype, got.tobytes())) in passed:
                    continue
                passed.add(bits)
                verdict = self.standard.judge(buffer, got, expected, evaluation)
                if verdict.wrong.any():
                    return Failure(case, runner, Difference(buffer, got, verdict))
                is_evidence |= verdict.is_evidence
        self.evidence += is_evidence
        return None

    def again(self, case: Case, runner: Runner) -> Failure | None:
        """The failure of a changed case, which may no longer be valid."""
        evaluation: Evaluation | ReadsUnwritten | None
        try:
            try:
                allowance = 10 * self.maker.allowance if self.domain.has_while else MAX_WORK
                evaluation = self.maker.evaluate(case, self.standard.freedom(), allowance)
            except ReadsUnwritten as error:
                evaluation = error
            except TooLong:
                if self.domain.has_while:
                    return None
                evaluation = None
            return self.failure(self.prepare(case, evaluation), [runner])
        except (Invalid, NoAnswer):
            return None
