"""Which schedule a plain call uses. A class of sizes is named by the answers to the questions that the rules ask."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from kscript.analysis.sites import root_context
from kscript.arith.convert import to_condition, to_expr
from kscript.arith.poly import Poly
from kscript.auto.choices import Choices
from kscript.auto.planner import Planner
from kscript.auto.rules import schedule_kernel
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Expr, Function, Var
from kscript.schedule.scheduler import Scheduler, State
from kscript.target import Target

SizeClass = tuple[bool, ...]

_LARGE = 1 << 12  # stands for a size that is not given


def run_rules(
    function: Function, target: Target, answer: Callable[[Poly], bool], knobs: Mapping[str, int] | None = None
) -> tuple[Scheduler, Choices]:
    sch, choices = Scheduler(function), Choices(root_context(function.requires), answer, knobs)
    plan = Planner(sch, target, choices)
    if target.is_gpu:
        from kscript.auto.gpu.rules import schedule_for_gpu

        schedule_for_gpu(plan)
    else:
        schedule_kernel(plan)
    return sch, choices


def answers_for(sizes: Mapping[Var, int]) -> Callable[[Poly], bool]:
    def answer(claim: Poly) -> bool:
        if claim.variables.isdisjoint(sizes):
            return True
        try:
            return bool(evaluate(to_expr(claim), {var: sizes.get(var, _LARGE) for var in claim.variables}) >= 0)
        except KeyError:
            return True

    return answer


@lru_cache(16)
def _plans(function: Function, target: Target) -> dict[SizeClass, tuple[Scheduler, Choices]]:
    """The classes that have been planned so far."""
    return {}


def _plan(function: Function, target: Target, answer: Callable[[Poly], bool]) -> SizeClass:
    sch, choices = run_rules(function, target, answer)
    _plans(function, target)[tuple(choices.answers)] = sch, choices
    return tuple(choices.answers)


def _replay(function: Function, target: Target, start: SizeClass) -> SizeClass:
    """The class whose answers begin with `start`, and are yes from there on."""
    answers = iter(start)
    return start if start in _plans(function, target) else _plan(function, target, lambda _: next(answers, True))


def _planned(function: Function, target: Target, key: SizeClass) -> tuple[Scheduler, Choices]:
    return _plans(function, target)[_replay(function, target, key)]


def size_class(function: Function, target: Target, sizes: Mapping[Var, int]) -> SizeClass:
    """Sizes that are left out count as large."""
    return _plan(function, target, answers_for(sizes))


def size_classes(function: Function, target: Target) -> list[SizeClass]:
    found, starts = [], list[SizeClass]([()])
    for start in starts:
        found.append(key := _replay(function, target, start))
        starts += [(*key[:position], False) for position in range(len(start), len(key))]
    return found


def conditions(function: Function, target: Target, key: SizeClass) -> tuple[Expr, ...]:
    """What holds for the sizes of this class and of no other."""
    return tuple(map(to_condition, _planned(function, target, key)[1].facts))


def schedule(function: Function, target: Target, key: SizeClass) -> Function:
    """The scheduled kernel, which is right at any size."""
    return _planned(function, target, key)[0].function


def history(function: Function, target: Target, key: SizeClass) -> list[State]:
    return list(_planned(function, target, key)[0].history)
