"""Which schedule a plain call uses. One class of sizes shares a schedule."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from kscript.analysis.rewrite import blocks_in, with_sizes
from kscript.analysis.sites import root_context
from kscript.arith.convert import to_condition, to_expr
from kscript.arith.poly import Poly
from kscript.auto.choices import Answer, Choices
from kscript.auto.planner import Planner
from kscript.auto.rules import schedule_kernel
from kscript.auto.tiny import tiny_condition, tiny_sizes
from kscript.ir.build import is_const
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Const, Expr, Function, Var
from kscript.ir.traverse import substitution, variables
from kscript.schedule.scheduler import Scheduler, State
from kscript.target import Target

Answers = tuple[bool, ...]
Tiny = tuple[tuple[str, int], ...]

_LARGE = 1 << 12  # stands for a size that is not given
_MANY_BLOCKS = 16


class SizeClass(NamedTuple):
    """The answers to the questions that the rules ask, and the sizes that are fixed. With None, any may be tiny."""

    answers: Answers
    tiny: Tiny | None = None


def run_rules(
    function: Function, target: Target, answer: Answer, knobs: Mapping[str, int] | None = None
) -> tuple[Scheduler, Choices]:
    # Each question may double the variants of a kernel, and saving or checking it compiles them all.
    questions = 4 if len(blocks_in(function.body)) <= _MANY_BLOCKS else 2
    sch, choices = Scheduler(function), Choices(root_context(function.requires), answer, questions, knobs)
    plan = Planner(sch, target, choices)
    if target.is_gpu:
        from kscript.auto.gpu.rules import schedule_for_gpu

        schedule_for_gpu(plan)
    else:
        schedule_kernel(plan)
    return sch, choices


def answers_for(sizes: Mapping[Var, int]) -> Answer:
    def answer(claim: Poly) -> bool | None:
        if claim.variables.isdisjoint(sizes):
            return None
        try:
            return bool(evaluate(to_expr(claim), {var: sizes.get(var, _LARGE) for var in claim.variables}) >= 0)
        except KeyError:
            return None

    return answer


def _values(function: Function, tiny: Tiny | None) -> dict[Var, int]:
    sizes = {size.name: size for buffer in function.arguments for size in variables(*buffer.shape)}
    return {sizes[name]: value for name, value in tiny or ()}


@lru_cache(16)
def _plans(function: Function, target: Target) -> dict[tuple[Tiny, Answers], tuple[Scheduler, Choices]]:
    """The classes that have been planned so far."""
    return {}


def _plan(function: Function, target: Target, tiny: Tiny, answer: Answer) -> Answers:
    sch, choices = run_rules(with_sizes(function, _values(function, tiny)) if tiny else function, target, answer)
    _plans(function, target)[tiny, tuple(choices.answers)] = sch, choices
    return tuple(choices.answers)


def _replay(function: Function, target: Target, tiny: Tiny, start: Answers) -> Answers:
    """The answers that begin with `start`, and are yes from there on."""
    given = iter(start)
    is_planned = (tiny, start) in _plans(function, target)
    return start if is_planned else _plan(function, target, tiny, lambda _: next(given, True))


def _planned(function: Function, target: Target, key: SizeClass) -> tuple[Scheduler, Choices]:
    tiny = key.tiny or ()
    return _plans(function, target)[tiny, _replay(function, target, tiny, key.answers)]


def size_class(function: Function, target: Target, sizes: Mapping[Var, int]) -> SizeClass:
    """Sizes that are left out count as large."""
    tiny = () if target.is_gpu else tuple((size.name, value) for size, value in tiny_sizes(function, sizes).items())
    has_sizes = any(variables(*buffer.shape) for buffer in function.arguments)
    return SizeClass(
        _plan(function, target, tiny, answers_for(sizes)), tiny if has_sizes and not target.is_gpu else None
    )


def size_classes(function: Function, target: Target) -> list[SizeClass]:
    """Classes that cover all sizes between them, and whose schedules are each right at any size."""
    found, starts = [], list[Answers]([()])
    for start in starts:
        found.append(SizeClass(answers := _replay(function, target, (), start)))
        starts += [(*answers[:position], False) for position in range(len(start), len(answers))]
    return found


def conditions(function: Function, target: Target, key: SizeClass) -> tuple[Expr, ...]:
    """What holds for the sizes of this class and of no other, beyond the shapes of its schedule's parameters."""
    found = [to_condition(fact) for fact in _planned(function, target, key)[1].facts]
    if key.tiny is not None:
        fixed = _values(function, key.tiny)
        found.append(substitution({size: Const(n) for size, n in fixed.items()})(tiny_condition(function, fixed)))
    return tuple(condition for condition in found if not is_const(condition, True))


def history(function: Function, target: Target, key: SizeClass) -> list[State]:
    return list(_planned(function, target, key)[0].history)
