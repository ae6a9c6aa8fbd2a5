"""Runs a graph from Python, a kernel at a time. This serves symbolic sizes and arrays of any layout."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from kscript.driver.kernel import Kernel
from kscript.graph.assumptions import Assumptions, value_at
from kscript.graph.kernels import FusedKernel
from kscript.graph.nodes import Constant, Input, Node, ordered
from kscript.graph.steps import Call, Step, View, plan_steps, with_copies
from kscript.ir.nodes import Var
from kscript.ops.sizes import as_poly, judged_by
from kscript.runtime.arrays import DeviceArray


def _run_view(shape: tuple[int, ...], array: Any) -> Any:
    return array.part(0, shape, array.dtype) if isinstance(array, DeviceArray) else array.reshape(shape)


def _run_call(call: Call, *arguments: Any) -> Any:
    params = call.kernel.function.params
    passed = zip(params, arguments, strict=True)
    given = [np.asarray(x) if np.isscalar(x) and not isinstance(param.value, Var) else x for param, x in passed]
    made = call.kernel(**{param.name: x for param, x in zip(params, given, strict=True)})
    everything = [*given, *(made if isinstance(made, tuple) else [made])]
    outputs = tuple(np.asarray(everything[node.position]) for node in call.outputs)
    return outputs[0] if len(outputs) == 1 else outputs


class Stepwise:
    """`whole` is a kernel that does all that the graph does and declines the sizes that it must not serve, or None."""

    def __init__(
        self, inputs: Sequence[Input], outputs: Sequence[Node], assumptions: Assumptions, fastmath: bool = False
    ) -> None:
        with judged_by(assumptions):
            self._inputs, self._outputs = inputs, with_copies(outputs)
        self._steps = plan_steps(inputs, self._outputs, assumptions, fastmath)
        self.whole: Kernel | None = None
        match self._steps:
            case [FusedKernel() as only] if len(only.inputs) == len(inputs):
                self.whole = only.kernel_for(assumptions.conditions())

    def _routine(self, step: Step, lengths: Mapping[Var, int]) -> Callable[..., Any]:
        """Like a kernel, it gives one output bare and several as a tuple."""
        if isinstance(step, View):
            return partial(_run_view, tuple(value_at(as_poly(size), lengths) for size in step.outputs[0].shape))
        return partial(_run_call, step) if isinstance(step, Call) else step.kernel

    @cached_property
    def _bind(self) -> Callable[..., Callable[..., Any]]:
        """From a routine for each step to a function of the inputs. A loop would cost more than small steps do."""
        constants = [node for node in ordered(self._outputs) if isinstance(node, Constant)]
        values = [*self._inputs, *constants, *(node for step in self._steps for node in step.outputs)]
        names = {node: f"v{number}" for number, node in enumerate(values)}

        def listed(nodes: Iterable[Node]) -> str:
            return ", ".join(names[node] for node in nodes)

        lines = ["return " + ", ".join(names[node] + "[()]" * (not node.ndim) for node in self._outputs)]
        needed = {*self._outputs, *constants}
        for number, step in reversed(list(enumerate(self._steps))):
            if done := set(step.inputs) - needed:
                lines.append(f"del {listed(done)}")
            lines.append(f"{listed(step.outputs) or '_'} = step{number}({listed(step.inputs)})")
            needed |= done
        routines = ", ".join(f"step{number}" for number in range(len(self._steps)))
        run = f"def run({listed(self._inputs)}): {'; '.join(reversed(lines))}"
        namespace: dict[str, Any] = {names[node]: node.value for node in constants}
        exec(f"def bind({routines}):\n {run}\n return run", namespace)
        bind: Callable[..., Callable[..., Any]] = namespace["bind"]
        return bind

    def at(self, lengths: Mapping[Var, int]) -> Callable[..., Any]:
        """A function of the inputs at these sizes. Like a kernel, it gives one output bare and several as a tuple."""
        if self.whole is not None:
            return self.whole
        return self._bind(*(self._routine(step, lengths) for step in self._steps))


def evaluate(nodes: Sequence[Node], known: Mapping[Input, Any]) -> list[Any]:
    """The values of nodes with static shapes, now. `known` has the inputs that they depend on."""
    made = Stepwise(list(known), nodes, Assumptions()).at({})(*known.values())
    return [made] if len(nodes) == 1 else list(made)
