"""`check` and the strategy behind it."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from kscript.target import Target, as_target
from kscript.testing.bounded import Freedom
from kscript.testing.cases import Case, CaseMaker
from kscript.testing.domain import Domain
from kscript.testing.evaluate import Invalid
from kscript.testing.layouts import Layout, place
from kscript.testing.oracles import NoAnswer, ReferenceOracle, SourceOracle
from kscript.testing.plans import Choices, Elements, Plan, Sizes, plans, require_hypothesis, sample, with_sweep
from kscript.testing.report import describe
from kscript.testing.shrink import Shrinker
from kscript.testing.subject import Runner, Subject, unscheduled
from kscript.testing.trial import Failure, Trials
from kscript.testing.values import Style

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# The statements that one case may run. Python takes about a microsecond for each, and numpy far less.
_SOURCE_ALLOWANCE, _REFERENCE_ALLOWANCE = 40_000, 120_000
_AVERAGE_SHARE = 0.5  # of that allowance; kernels with large fixed sizes get fewer cases instead
_FEWEST_CASES = 3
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
    require_hypothesis()
    if not isinstance(max_examples, int) or max_examples < 1:
        raise ValueError(f"max_examples is a number of cases, at least 1, not {max_examples!r}")
    kernel = unscheduled(thing)
    domain = Domain(kernel.function)
    oracle = SourceOracle(domain, kernel) if reference is None else ReferenceOracle(domain, reference)
    choices = Choices(domain, sizes, elements)
    subject = Subject(thing, target)
    allowance = _SOURCE_ALLOWANCE if reference is None else _REFERENCE_ALLOWANCE
    trials = Trials(CaseMaker(domain, choices, oracle.outputs, allowance, reference is None), oracle)

    seed = _fresh_seed() if seed is None else seed
    styles = (*_ORDINARY_STYLES, *([Style.EXTREME] if reference is None else []))
    boundaries = domain.boundaries(subject.scheduled, as_target(target).vector_bytes)
    drawn = sample(plans(domain, choices, boundaries, styles), max_examples, seed)
    free = {size: factors for size, factors in boundaries.items() if size not in choices.sizes}
    drawn = with_sweep(drawn, free, styles, seed)
    if (failure := _search(trials, subject.runners, drawn)) is not None:
        raise AssertionError(describe(trials, failure, _first_wrong_step(trials, subject, failure), seed))


def _fresh_seed() -> int:
    import hypothesis

    return 0 if hypothesis.settings().derandomize else random.SystemRandom().getrandbits(32)


def _search(trials: Trials, runners: Sequence[Runner], drawn: list[Plan]) -> Failure | None:
    """The first failure, shrunk. Raises if too few of the plans tested anything."""
    __tracebackhide__ = True
    obstacles: Counter[str] = Counter()
    cause, tried = None, 0
    for plan in drawn:
        if tried >= _FEWEST_CASES and trials.maker.work > _AVERAGE_SHARE * trials.maker.allowance * len(drawn):
            break
        tried += 1
        try:
            if (failure := _try(trials, runners, plan)) is not None:
                return Shrinker(trials, failure, plan, drawn).shrunk()
        except (Invalid, NoAnswer) as error:
            obstacles[str(error)] += 1
            cause = error.__cause__
    if (failure := _needless_refusal(trials, runners[0])) is not None:
        return failure
    if trials.evidence <= tried // 20:
        obstacle = obstacles.most_common(1)[0][0] if obstacles else "no result is finite and determined"
        raise AssertionError(
            f"could not test {trials.domain.function.name}: {tried - trials.evidence} of {tried} cases gave nothing to "
            f"compare, mostly because {obstacle}.\nIf the kernel is right, say what it accepts with sizes= or elements=."
        ) from cause
    return None


def _try(trials: Trials, runners: Sequence[Runner], plan: Plan) -> Failure | None:
    freedom = trials.standard.freedom()
    try:
        return trials.failure(*(made := trials.maker.make(plan, freedom)), runners)
    except NoAnswer as error:
        if not error.sizes or any(size in trials.maker.choices.sizes for size in error.sizes):
            raise
        sizes = {size: int(made[0].scalars[size][0]) for size in plan.sizes} | dict(error.sizes)
        return trials.failure(*trials.maker.make(replace(plan, sizes=sizes), freedom), runners)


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
        if all(answer.shape == domain.shape(buffer, case.scalars) for buffer, answer in answers.items()):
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
    scheduled = getattr(getattr(kernel, "kernel", kernel) if hasattr(kernel, "trace") else kernel, "function", None)
    boundaries = domain.boundaries([scheduled or domain.function], Target().vector_bytes)

    def realised(plan: Plan) -> tuple[Any, ...]:
        maker = CaseMaker(domain, choices, set(domain.written) - domain.read, _SOURCE_ALLOWANCE, False)
        try:
            case: Case = maker.make(plan, Freedom())[0]
        except Invalid:
            hypothesis.reject()
        placed = {b.name: place(array, case.layouts.get(b, Layout.DENSE)).array for b, array in case.arrays.items()}
        return tuple((case.arguments(domain) | placed).values())

    return plans(domain, choices, boundaries, _ORDINARY_STYLES).map(realised)
