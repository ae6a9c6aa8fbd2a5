"""`ks.Schedule` and `ks.auto_schedule`."""

import operator
from collections.abc import Mapping
from typing import Any

from kscript.driver.build import build
from kscript.driver.kernel import Kernel
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Var
from kscript.lower.arguments import solve_sizes
from kscript.schedule.scheduler import Scheduler
from kscript.schedule.trace import Trace
from kscript.target import Target, as_target

__all__ = ["Schedule", "Trace", "auto_schedule"]


class Schedule(Scheduler):
    """Rearranges a kernel's loops, starting from how they are written. Every step is proved to keep its result.

    A block or a loop is given by its handle or its printed name. A step that is refused raises `ScheduleError` and
    changes nothing.
    """

    def __init__(self, kernel: Kernel) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"a Schedule starts from a kernel, made by @ks.kernel, but got {kernel!r}")
        super().__init__(kernel.function)
        self.original = kernel

    @property
    def kernel(self) -> Kernel:
        """The kernel as it is scheduled so far. It builds as it stands."""
        return Kernel.from_function(self.function, auto=False)

    def script(self) -> str:
        """The scheduled kernel as Python."""
        return self.kernel.script()

    def build(self, target: str | Target = "cpu") -> Any:
        """Compile the kernel exactly as it is scheduled."""
        return build(self, target)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.original, self.trace)


def _restore(kernel: Kernel, trace: Trace) -> Schedule:
    return trace.apply(Schedule(kernel))


def auto_schedule(kernel: Kernel, target: str | Target = "cpu", sizes: Mapping[str, int] | None = None) -> Schedule:
    """The schedule that a plain call uses at these sizes, ready to read and edit. Sizes that are left out are large."""
    from kscript.auto import plan

    sch, target = Schedule(kernel), as_target(target)
    known = {solution.size.name: solution.size for solution in solve_sizes(kernel.function)}
    known |= {param.name: param.value for param in kernel.function.params if isinstance(param.value, Var)}
    values = {}
    for name, value in (sizes or {}).items():
        if str(name) not in known:
            raise ValueError(f"{kernel.__name__} has no size {name}; its sizes are: {', '.join(known) or 'none'}")
        values[known[str(name)]] = operator.index(value)
    if kernel.function.auto:
        with deep_recursion():
            plan.apply(sch, target, plan.size_class(kernel.function, target, values)[0])
    return sch
