"""`check` and the strategy behind it."""

import random
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kscript.ir.limits import rare_collections
from kscript.ir.nodes import Var
from kscript.target import Target, as_target
from kscript.testing.bounded import Freedom
from kscript.testing.cases import CaseMaker
from kscript.testing.domain import Domain
from kscript.testing.evaluate import Invalid
from kscript.testing.oracles import NoAnswer, ReferenceOracle, SourceOracle
from kscript.testing.plans import (
    Choices,
    Elements,
    Plan,
    Sizes,
    plans,
    require_hypothesis,
    sample,
    with_few_layouts,
    with_sweep,
)
from kscript.testing.report import describe
from kscript.testing.shrink import Shrinker
from kscript.testing.subject import Runner, Subject, subject_of, unscheduled
from kscript.testing.trial import Failure, Trial, Trials
from kscript.testing.values import Style

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# The statements that one case may run. Python takes about a microsecond for each, and numpy far less.
_SOURCE_ALLOWANCE, _REFERENCE_ALLOWANCE = 40_000, 120_000
_AVERAGE_SHARE = 0.5  # of that allowance; kernels with large fixed sizes get fewer cases instead
_FEWEST_CASES = 3
_MANY_CELLS = 1000  # beyond which strided arrays get code of their own
_ORDINARY_STYLES = (Style.WHOLE, Style.PLAIN, Style.POSITIVE, Style.NEGATIVE, Style.LARGE, Style.WIDE, Style.SPECIAL)


def check(
    thing: object,
    reference: Callable[..., Any] | None = None,
    *,
    target: str | Target = "cpu",
    max_examples: int = 100,
    sizes: Sizes = None,
    elements: Elements = None,
    seed: int | None = None,
) -> None:
    """Test a kernel, a `Schedule` or a compiled kernel on drawn arguments, and raise `AssertionError` if it is wrong.

    `reference` gets copies of the parameters and sizes that it names, and returns the kernel's results in order: the
    arrays that it writes, then what it returns. Without one, the standard is `py_func` of the unscheduled kernel.

    `sizes` is a size, a list of them or a hypothesis strategy, for all sizes or in a dict by name. `elements` is a
    number, `(lowest, highest)`, a strategy or a function that changes the drawn array, for all data or by parameter.
    """
    __tracebackhide__ = True
    with rare_collections():
        checker = Checker(thing, reference, max_examples, sizes, elements, seed)
        subject = subject_of(thing, target)
        checker.draw(max_examples, checker.domain.boundaries(subject.scheduled, as_target(target).vector_bytes))
        checker.check(subject)


class Checker:
    """Cases of one kernel with their right results, which are worked out once however many subjects are checked."""

    def __init__(
        self,
        thing: object,
        reference: Callable[..., Any] | None,
        max_examples: int,
        sizes: Sizes,
        elements: Elements,
        seed: int | None,
    ) -> None:
        require_hypothesis()
        if not isinstance(max_examples, int) or max_examples < 1:
            raise ValueError(f"max_examples is a number of cases, at least 1, not {max_examples!r}")
        kernel = unscheduled(thing)
        self.domain = domain = Domain(kernel.function)
        self.seed = _fresh_seed() if seed is None else seed
        oracle = SourceOracle(domain, kernel) if reference is None else ReferenceOracle(domain, reference)
        allowance = _SOURCE_ALLOWANCE if reference is None else _REFERENCE_ALLOWANCE
        choices = Choices(domain, sizes, elements, empty=filter(domain.is_column, oracle.outputs))
        maker = CaseMaker(domain, choices, oracle.outputs, allowance, reference is None)
        self._trials = Trials(maker, oracle)
        self._styles = (*_ORDINARY_STYLES, *([Style.EXTREME] if reference is None else []))
        self._plans: list[Plan] = []
        self._prepared: list[Trial | Invalid | NoAnswer] = []

    def draw(self, count: int, boundaries: Mapping[Var, list[int]]) -> None:
        choices = self._trials.maker.choices
        drawn = sample(plans(self.domain, choices, boundaries, self._styles), count, self.seed)
        free = {size: factors for size, factors in boundaries.items() if size not in choices.sizes}
        self._plans = with_few_layouts(with_sweep(drawn, free, self._styles, self.seed), self.domain.buffers, self.seed)

    def _each_trial(self) -> Iterator[tuple[Plan, Trial | Invalid | NoAnswer]]:
        maker = self._trials.maker
        for n, plan in enumerate(self._plans):
            if n == len(self._prepared):
                if n >= _FEWEST_CASES and maker.work > _AVERAGE_SHARE * maker.allowance * len(self._plans):
                    return
                try:
                    self._prepared.append(self._trials.planned(plan))
                except (Invalid, NoAnswer) as error:
                    self._prepared.append(error)
            yield plan, self._prepared[n]

    def _first_failure(self, subject: Subject) -> Failure | None:
        """The chooser would compile every variant again, so it gets only the first case of each kind of layout."""
        trials, chosen = self._trials, set()
        for plan, trial in self._each_trial():
            if not isinstance(trial, Trial):
                continue
            runners = subject.runners
            kind = trial.case.is_strided and 1 + (sum(a.size for a in trial.case.arrays.values()) > _MANY_CELLS)
            if subject.chooser and kind not in chosen:
                chosen.add(kind)
                runners = [subject.chooser, *runners]
            if (failure := trials.failure(trial, runners)) is not None:
                plain = subject.chooser and trials.failure(trial, [subject.chooser])
                return Shrinker(trials, plain or failure, plan, self._plans).shrunk()
        return None

    def check(self, subject: Subject) -> None:
        """Raises `AssertionError` for the first failure, shrunk, or if too few cases tested anything."""
        __tracebackhide__ = True
        trials = self._trials
        trials.evidence = 0
        failure = self._first_failure(subject) or _needless_refusal(trials, subject.chooser or subject.runners[0])
        if failure is not None:
            step = _first_wrong_step(trials, subject, failure)
            raise AssertionError(describe(trials, failure, step, self.seed, subject.preamble))
        if trials.evidence <= (tried := len(self._prepared)) // 20:
            errors = [error for error in self._prepared if isinstance(error, Exception)]
            obstacle = statistics.mode(map(str, errors)) if errors else "no result is finite and determined"
            raise Untestable(
                f"could not test {self.domain.function.name}: {tried - trials.evidence} of {tried} cases gave nothing "
                f"to compare, mostly because {obstacle}.\n"
                "If the kernel is right, say what it accepts with sizes= or elements=."
            ) from (errors[-1].__cause__ if errors else None)


class Untestable(AssertionError):
    """No drawn case had a result that could have been wrong."""


def _fresh_seed() -> int:
    import hypothesis

    return 0 if hypothesis.settings().derandomize else random.SystemRandom().getrandbits(32)


def _needless_refusal(trials: Trials, runner: Runner) -> Failure | None:
    """Sizes, none of them small, at which an index leaves its buffer although the reference has an answer."""
    domain, smallest = trials.domain, max(trials.domain.constants(), default=1) + 1
    ample = [
        pair for pair in trials.maker.refused if all(pair[0].scalars[size][0] >= smallest for size in domain.sizes)
    ]
    ample.sort(key=lambda pair: sum(array.size for array in pair[0].arrays.values()))
    for case, error in ample[:_FEWEST_CASES] if trials.oracle.is_independent else ():
        try:
            answers = trials.oracle.expect(case, 0).arrays
        except NoAnswer:
            continue
        if all(domain.is_column(b) or answer.shape == domain.shape(b, case.scalars) for b, answer in answers.items()):
            what = (
                f"The kernel refuses these arguments: {error}. If it is meant to, say so with an assert on the sizes."
            )
            return Failure(replace(case, layouts={}, threaded=False), runner, what)
    return None


def _first_wrong_step(trials: Trials, subject: Subject, failure: Failure) -> str:
    if subject.schedule is None:
        return ""
    steps = list(subject.schedule.trace)
    for count in range(len(steps)):
        earlier = subject.schedule.copy()
        earlier.undo(len(steps) - count)
        if trials.again(failure.case, replace(failure.runner, call=earlier.build(subject.target))) is not None:
            break
    else:
        count = len(steps)
    if count == 0:
        return "The schedule is not the cause: the loops as written differ too."
    return f"The first step that differs is step {count} of {len(steps)}: {steps[count - 1]}"


def arguments(kernel: object, *, sizes: Sizes = None, elements: Elements = None) -> "SearchStrategy[tuple[Any, ...]]":
    """A hypothesis strategy for a tuple of valid arguments, in the order of the kernel's parameters.

    Arrays come in several layouts, and those that the kernel only writes hold poison. The options are `check`'s.
    """
    require_hypothesis()
    import hypothesis

    domain = Domain(unscheduled(kernel).function)
    choices = Choices(domain, sizes, elements)
    boundaries = domain.boundaries([getattr(kernel, "function", domain.function)], Target().vector_bytes)

    def realised(plan: Plan) -> tuple[Any, ...]:
        maker = CaseMaker(domain, choices, set(domain.written) - domain.read, _SOURCE_ALLOWANCE, False)
        try:
            case = maker.make(plan, Freedom())[0]
        except Invalid:
            hypothesis.reject()
        placed = {buffer.name: placement.array for buffer, placement in case.placed(domain).items()}
        return tuple((case.arguments(domain) | placed).values())

    return plans(domain, choices, boundaries, _ORDINARY_STYLES).map(realised)
