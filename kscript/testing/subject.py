"""The thing under test, and the ways to run it on a case."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kscript.driver.backends import compiled_for
from kscript.driver.build import build
from kscript.driver.kernel import Kernel
from kscript.driver.schedule import Schedule
from kscript.driver.threads import forced_threads
from kscript.ir.nodes import Buffer, Function
from kscript.target import Target, as_target
from kscript.testing.bounded import Array
from kscript.testing.cases import Case
from kscript.testing.domain import Domain


class Misbehaved(Exception):
    """A call raised, or wrote where it must not."""


@dataclass(frozen=True, slots=True)
class Runner:
    """`spelling` is Python that gives `call`. Unless it takes `strided` arrays, it gets dense ones in their place."""

    call: Callable[..., Any]
    spelling: str
    strided: bool = True
    is_forced: bool = False  # to run at sizes that other code serves


def unscheduled(thing: object) -> Kernel:
    kernel = thing if isinstance(thing, Kernel) else getattr(thing, "original", None) or getattr(thing, "kernel", None)
    if not isinstance(kernel, Kernel):
        raise TypeError(f"ks.testing takes a kernel, a Schedule or what ks.build returns, not {thing!r}")
    return kernel


@dataclass(frozen=True, slots=True)
class Subject:
    """`scheduled` holds the IR of all that `runners` run. They were built for `target`, from `schedule` if any."""

    runners: Sequence[Runner]
    scheduled: Sequence[Function] = ()
    schedule: Schedule | None = None
    target: str | Target = "cpu"
    chooser: Runner | None = None  # the callable that picks among the runners by size, if there are several

    @property
    def preamble(self) -> list[str]:
        """Python that the runners' spelling needs."""
        if self.schedule is None:
            return []
        return [f"sch = ks.Schedule({self.schedule.original.function.name})", *map(str, self.schedule.trace)]


def subject_of(thing: Any, target: str | Target, strided: bool = True) -> Subject:
    name, on_target = unscheduled(thing).function.name, "" if target == "cpu" else f", {target!r}"
    schedule = thing if isinstance(thing, Schedule) else None
    compiled, spelling = thing, "compiled"
    if isinstance(thing, (Schedule, Kernel)):
        compiled = build(thing, target) if isinstance(thing, Schedule) else compiled_for(thing, as_target(target))
        spelling = f"ks.build({name if schedule is None else 'sch'}{on_target})"
    variants = compiled.variants()
    whole = Runner(compiled, name if isinstance(thing, Kernel) and not on_target else spelling, strided)
    functions = [variant.function for variant in variants]
    if len(variants) == 1:
        return Subject([whole], functions, schedule, target)
    forced = [Runner(call, f"{spelling}.variants()[{n}]", False, True) for n, call in enumerate(variants)]
    return Subject(forced, functions, schedule, target, whole)


def call_with(domain: Domain, call: Callable[..., Any], arguments: dict[str, Any]) -> dict[Buffer, Array]:
    """The results of a call, as arrays."""
    keywords = {param.name: arguments[param.name] for param in domain.params if param.keyword_only}
    returned = call(*(value for name, value in arguments.items() if name not in keywords), **keywords)
    values = {param.value: arguments[param.name] for param in domain.params}
    values |= zip(domain.returned, returned if domain.function.returns_tuple else (returned,), strict=False)
    arrays = domain.as_arrays({result: values[result] for result in domain.results})
    return {b: np.asarray(x, b.dtype.numpy if domain.is_column(b) else None) for b, x in arrays.items()}


def run(runner: Runner, domain: Domain, case: Case) -> dict[Buffer, Array]:
    """Call on guarded copies of the case's arrays."""
    placed = (case if runner.strided or not case.is_strided else replace(case, layouts={})).placed(domain)
    before = {buffer: placement.storage.copy() for buffer, placement in placed.items()}
    arguments = case.arguments(domain) | {buffer.name: placement.array for buffer, placement in placed.items()}
    try:
        with forced_threads() if case.threaded else nullcontext():
            arrays = call_with(domain, runner.call, arguments)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError) as error:
        raise Misbehaved(f"It raises {type(error).__name__} on arguments that are valid: {error}") from error
    for buffer, placement in placed.items():
        if buffer not in domain.written and not np.array_equal(placement.storage, before[buffer]):
            raise Misbehaved(f"It changes its input {buffer.name}, or the memory around it.")
        if buffer in domain.written and not placement.guards_hold(before[buffer], case.arrays[buffer]):
            raise Misbehaved(f"It writes outside {buffer.name}.")
    return arrays
