"""What is searched: the knobs of the automatic rules, or the choices of a user's own schedule function."""

import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import cloudpickle

from kscript.arith.convert import to_condition
from kscript.arith.poly import Poly
from kscript.auto import plan
from kscript.driver.kernel import Kernel
from kscript.driver.schedule import Schedule
from kscript.ir.nodes import Function, Var
from kscript.ir.printer import expression
from kscript.schedule.scheduler import Scheduler
from kscript.target import Target
from kscript.tune.messages import Offered, Point


class Planned(NamedTuple):
    sch: Scheduler
    offered: Offered


def by_rules(function: Function, target: Target, sizes: Mapping[Var, int], point: Point) -> Planned:
    """The rules' questions about sizes are knobs too, since a false answer can only change the speed."""
    if not function.auto:
        return Planned(Scheduler(function), {})
    truth, questions = plan.answers_for(sizes), {}

    def answer(claim: Poly) -> bool:
        name, holds = f"as if {expression(to_condition(claim))}", int(truth(claim) is not False)
        questions[name] = holds, 1 - holds
        return bool(point.get(name, holds))

    sch, choices = plan.run_rules(function, target, answer, point)
    return Planned(sch, {name: tuple(map(int, values)) for name, values in choices.offered.items()} | questions)


class UserSpace:
    """Each knob's value is a position in its list of choices, so the choices themselves can be anything."""

    def __init__(self, schedule: Callable[..., object], choices: Mapping[str, Iterable[Any]]) -> None:
        self._schedule, self._choices = schedule, {name: _listed(name, values) for name, values in choices.items()}
        try:
            inspect.signature(schedule).bind(None, **self._choices)
        except TypeError as error:
            wanted = ", ".join(["sch", *(f"{name}=..." for name in self._choices)])
            raise TypeError(f"schedule must be a function that can be called as schedule({wanted}): {error}") from None
        self.offered = {name: tuple(range(len(values))) for name, values in self._choices.items()}

    def values(self, point: Point) -> dict[str, Any]:
        return {name: values[point.get(name, 0)] for name, values in self._choices.items()}

    def plan(self, function: Function, point: Point) -> Planned:
        sch = Schedule(Kernel(function))
        made = self._schedule(sch, **self.values(point))
        return Planned(made if isinstance(made, Schedule) else sch, self.offered)

    def to_bytes(self) -> bytes:
        """With the code of the function's own module, which a worker may be unable to import."""
        module = sys.modules.get(getattr(getattr(self._schedule, "func", self._schedule), "__module__", ""))
        is_new = module is not None and module.__name__ not in cloudpickle.list_registry_pickle_by_value()
        if is_new:
            cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(self))
        except Exception as error:
            raise TypeError(f"the schedule function and its choices cannot be sent to a worker: {error}") from error
        finally:
            if is_new:
                cloudpickle.unregister_pickle_by_value(module)


def _listed(name: str, values: Iterable[Any]) -> list[Any]:
    if isinstance(values, (str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"the choices for {name} must be a list of values, but got {values!r}")
    if not (found := list(values)):
        raise ValueError(f"the list of choices for {name} is empty")
    return found
