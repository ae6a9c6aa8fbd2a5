"""`ks.Schedule` and `ks.auto_schedule`."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kscript.driver.build import build
from kscript.driver.kernel import Kernel
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Function, Var
from kscript.lower.arguments import solve_sizes
from kscript.schedule.scheduler import Scheduler
from kscript.schedule.trace import Trace
from kscript.target import Target, as_target

if TYPE_CHECKING:
    from kscript.driver.display import Text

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

    def show(self) -> None:
        """Print the scheduled kernel, highlighted in a terminal or a notebook."""
        self.kernel.show()

    def diff(self, since: "int | Schedule | Kernel" = 1) -> "Text":
        """What the last `since` steps changed, or how this differs from another schedule or a kernel."""
        from kscript.driver.display import diff

        if isinstance(since, (Schedule, Kernel)):
            return diff(_script(since.function), self.script())
        if operator.index(since) < 0:
            raise ValueError(f"diff takes a number of steps, which cannot be {since}")
        return diff(_script(self.history[-1 - since :][0].function), self.script())

    def explain(self, sizes: Mapping[str, int] | None = None, target: str | Target = "cpu") -> "Text":
        """Each loop's extent, kind and bytes touched, and the kinds that it could take. Sizes default to 1024."""
        from kscript.driver.explain import explain

        with deep_recursion():
            return explain(self, _size_values(self.original, sizes, default=1024), as_target(target))

    def plot_order(self, block: str, sizes: Mapping[str, int] | None = None, ax: Any = None) -> Any:
        """Draw the order in which a block visits its cells, and return the matplotlib axes. Sizes default to 8."""
        from kscript.driver.plots import plot_order

        return plot_order(self.function, self._block(block), _size_values(self.original, sizes, default=8), ax)

    def __repr__(self) -> str:
        from kscript.driver.display import Code

        return repr(Code(self.script()))

    def __str__(self) -> str:
        return self.script()

    def _repr_html_(self) -> str:
        from kscript.driver.display import history_html

        return history_html([_script(state.function) for state in self.history], list(map(str, self.trace)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.original, self.trace)


def _restore(kernel: Kernel, trace: Trace) -> Schedule:
    return trace.apply(Schedule(kernel))


def _script(function: Function) -> str:
    return Kernel.from_function(function, auto=False).script()


def _size_values(kernel: Kernel, sizes: Mapping[str, int] | None, default: int | None = None) -> dict[Var, int]:
    """Sizes and integer parameters, given by name."""
    scalars = (param.value for param in kernel.function.params if isinstance(param.value, Var))
    variables = [*(solution.size for solution in solve_sizes(kernel.function)), *scalars]
    known = {variable.name: variable for variable in variables if variable.dtype.is_integer}
    values = {} if default is None else dict.fromkeys(known.values(), default)
    for name, value in (sizes or {}).items():
        if str(name) not in known:
            raise ValueError(f"{kernel.__name__} has no size {name}; its sizes are: {', '.join(known) or 'none'}")
        values[known[str(name)]] = operator.index(value)
    return values


def auto_schedule(kernel: Kernel, target: str | Target = "cpu", sizes: Mapping[str, int] | None = None) -> Schedule:
    """The schedule that a plain call uses at these sizes, ready to read and edit. Sizes that are left out are large.

    Where large arrays have rows of under 8 elements, it is a schedule of the kernel specialised to that length.
    """
    from kscript.driver import records, tuned
    from kscript.driver.compiled import Arrangement

    sch, target = Schedule(kernel), as_target(target)
    values = _size_values(kernel, sizes)
    if kernel.function.auto:
        found = records.improvements(kernel, target, Arrangement((None,) * len(kernel.interface.parameters)))
        with deep_recursion():
            history = tuned.history(sch.function, target, tuned.size_class(sch.function, target, values, found))
        sch = sch if history[0].function is sch.function else Schedule(Kernel(history[0].function))
        sch.history = history
    return sch
