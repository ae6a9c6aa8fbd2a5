"""`check_schedules` and the strategy behind it."""

from collections import Counter
from collections.abc import Callable, Iterator
from random import Random
from typing import TYPE_CHECKING, Any

from kscript.driver.build import lower
from kscript.driver.schedule import Schedule
from kscript.errors import ScheduleError
from kscript.target import Target, as_target
from kscript.testing.checking import Checker
from kscript.testing.plans import Elements, Sizes, require_hypothesis
from kscript.testing.steps import FACTORS, take_steps
from kscript.testing.subject import subject_of, unscheduled

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_CASES = 30  # for each schedule
_STRIDED_EVERY = 16  # schedules, since strided arrays are compiled for separately


def _random_schedule(thing: object, random: Random, target: str | Target, max_steps: int) -> Schedule:
    sch = thing.copy() if isinstance(thing, Schedule) else Schedule(unscheduled(thing))
    given = len(sch.trace)
    take_steps(sch, random, random.randint(1, max_steps), on_gpu=as_target(target).kind != "cpu")
    while as_target(target).is_gpu and len(sch.trace) > given and not _fits(sch, target):
        sch.undo()
    return sch


def _fits(sch: Schedule, target: str | Target) -> bool:
    """Whether the loops make launches that a GPU can run, which only shows once they are all in place."""
    try:
        lower(sch, target)
    except ScheduleError:
        return False
    return True


def _check_max_steps(max_steps: int) -> None:
    if not isinstance(max_steps, int) or max_steps < 1:
        raise ValueError(f"max_steps is a number of schedule steps, at least 1, not {max_steps!r}")


def schedules(kernel: object, *, target: str | Target = "cpu", max_steps: int = 12) -> "SearchStrategy[Schedule]":
    """A hypothesis strategy for a `Schedule` of up to `max_steps` accepted steps, after those of a given schedule."""
    require_hypothesis()
    from hypothesis import strategies as st

    unscheduled(kernel)
    _check_max_steps(max_steps)
    return st.randoms(use_true_random=False).map(lambda random: _random_schedule(kernel, random, target, max_steps))


def checked_schedules(checker: Checker, kernel: object, target: str | Target, max_steps: int) -> Iterator[Schedule]:
    """Random schedules without end, each after it has passed."""
    boundaries = checker.domain.boundaries([], as_target(target).vector_bytes)
    checker.draw(_CASES, {size: sorted({*factors, *FACTORS}) for size, factors in boundaries.items()})
    random = Random(checker.seed)
    while True:
        sch = _random_schedule(kernel, random, target, max_steps)
        try:
            checker.check(subject_of(sch, target, strided=random.randrange(_STRIDED_EVERY) == 0))
        except AssertionError:
            raise
        except Exception as error:
            error.add_note(f"With this schedule:\n{sch.trace}")
            raise
        yield sch


def check_schedules(
    kernel: object,
    reference: Callable[..., Any] | None = None,
    *,
    target: str | Target = "cpu",
    max_examples: int = 20,
    max_steps: int = 12,
    sizes: Sizes = None,
    elements: Elements = None,
    seed: int | None = None,
) -> Counter[str]:
    """Check `max_examples` random schedules as `check` does, and return how often each primitive was accepted."""
    __tracebackhide__ = True
    _check_max_steps(max_steps)
    checked = checked_schedules(
        Checker(kernel, reference, max_examples, sizes, elements, seed), kernel, target, max_steps
    )
    return Counter(step.primitive for _ in range(max_examples) for step in next(checked).trace)
