"""Runs a graph from Python, a kernel at a time. This serves symbolic sizes and arrays of any layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kscript.driver.kernel import Kernel
from kscript.graph.assumptions import Assumptions, value_at
from kscript.graph.kernels import FusedKernel, shared
from kscript.graph.nodes import Constant, Input, Node, ordered
from kscript.graph.steps import Call, Step, View, plan_steps, with_copies
from kscript.ir.nodes import Assert, Var
from kscript.ops.sizes import as_poly, judged_by
from kscript.runtime.arrays import DeviceArray


class _Instruction(NamedTuple):
    """`run` takes the slots in `reads` and gives a sequence for those in `writes`. Those in `frees` are then done."""

    run: Callable[..., Sequence[Any]]
    reads: list[int]
    writes: list[int]
    frees: list[int]


def _run_fused(kernel: Kernel, *arguments: Any) -> Sequence[Any]:
    made = kernel(*arguments)
    return made if isinstance(made, tuple) else (made,)


def _run_view(shape: tuple[int, ...], array: Any) -> Sequence[Any]:
    return (array.part(0, shape, array.dtype) if isinstance(array, DeviceArray) else array.reshape(shape),)


def _run_call(call: Call, *arguments: Any) -> Sequence[Any]:
    params = call.kernel.function.params
    given = [x if isinstance(param.value, Var) else np.asarray(x) for param, x in zip(params, arguments, strict=True)]
    made = call.kernel(**{param.name: x for param, x in zip(params, given, strict=True)})
    everything = [*given, *(made if isinstance(made, tuple) else [made])]
    return [np.asarray(everything[node.position]) for node in call.outputs]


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
                declines = tuple(Assert(condition, "", "decline") for condition in assumptions.conditions())
                self.whole = shared(replace(only.kernel.function, requires=declines))

    def _routine(self, step: Step, lengths: Mapping[Var, int]) -> Callable[..., Sequence[Any]]:
        if isinstance(step, View):
            return partial(_run_view, tuple(value_at(as_poly(size), lengths) for size in step.outputs[0].shape))
        return partial(_run_call, step) if isinstance(step, Call) else partial(_run_fused, step.kernel)

    def at(self, lengths: Mapping[Var, int]) -> Callable[..., Any]:
        """A function of the inputs at these sizes. Like a kernel, it gives one output bare and several as a tuple."""
        if self.whole is not None:
            return self.whole
        constants = [node for node in ordered(self._outputs) if isinstance(node, Constant)]
        values = [*self._inputs, *constants, *(node for step in self._steps for node in step.outputs)]
        slots = {node: slot for slot, node in enumerate(values)}
        start = [*(node.value for node in constants), *[None] * (len(values) - len(self._inputs) - len(constants))]
        results = [slots[node] for node in self._outputs]
        program, seen = [], set(results)
        for step in reversed(self._steps):
            reads, writes = ([slots[node] for node in nodes] for nodes in (step.inputs, step.outputs))
            program.append(_Instruction(self._routine(step, lengths), reads, writes, list(set(reads) - seen)))
            seen.update(reads)
        program.reverse()

        def run(*inputs: Any) -> Any:
            held: list[Any] = [*inputs, *start]
            for routine, reads, writes, frees in program:
                for slot, value in zip(writes, routine(*[held[slot] for slot in reads]), strict=True):
                    held[slot] = value
                for slot in frees:
                    held[slot] = None
            made = [held[slot] if held[slot].ndim else held[slot][()] for slot in results]
            return made[0] if len(made) == 1 else tuple(made)

        return run


def evaluate(nodes: Sequence[Node], known: Mapping[Input, Any]) -> list[Any]:
    """The values of nodes with static shapes, now. `known` has the inputs that they depend on."""
    made = Stepwise(list(known), nodes, Assumptions()).at({})(*known.values())
    return [made] if len(nodes) == 1 else list(made)
