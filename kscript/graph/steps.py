"""The steps that compute a graph's outputs: fused kernels, views and the calls of kernels that the user wrote."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from kscript import ops
from kscript.driver.kernel import Kernel
from kscript.graph.assumptions import Assumptions
from kscript.graph.fusion import is_view, partition
from kscript.graph.kernels import FusedKernel
from kscript.graph.nodes import Input, KernelCall, Node, Operation, apply, ordered, with_inputs
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Buffer, Function, Var
from kscript.lower.arguments import solve_sizes
from kscript.ops.sizes import Dim, Shape, Size, as_poly, judged_by, shown


@dataclass(frozen=True)
class View:
    inputs: Sequence[Node]
    outputs: Sequence[Node]


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    inputs: Sequence[Node]
    outputs: Sequence[KernelCall]


Step: TypeAlias = FusedKernel | View | Call


def bind_shapes(function: Function, shapes: Sequence[Shape], scalars: Mapping[Var, Dim]) -> dict[Var, Dim]:
    """The sizes of a kernel whose parameters have these shapes, with the scalars that shapes depend on."""
    given, sizes = dict(zip((param.value for param in function.params), shapes, strict=True)), dict(scalars)
    for solution in solve_sizes(function):
        length = Var("length")
        sizes[solution.size] = evaluate(solution.value(length), sizes | {length: given[solution.buffer][solution.axis]})
    for buffer, shape in given.items():
        if isinstance(buffer, Buffer) and shape != (expected := tuple(evaluate(n, sizes) for n in buffer.shape)):
            raise ValueError(
                f"{function.name}: {buffer.name} must have shape {shown(expected)}, but got {shown(shape)}"
            )
    return sizes


def memory_of(node: Node) -> Node:
    """The value that owns the memory in which this one lies."""
    while is_view(node) or (isinstance(node, KernelCall) and node.position < len(node.inputs)):
        node = node.inputs[node.position if isinstance(node, KernelCall) else 0]
    return node


def with_copies(outputs: Sequence[Node]) -> list[Node]:
    """Equal outputs, each in memory of its own, from a graph in which a kernel overwrites only a private copy."""
    new: dict[Node, Node] = {}
    arguments: dict[object, list[Node]] = {}
    for node in ordered(outputs):
        inputs = [new[operand] for operand in node.inputs]
        if isinstance(node, KernelCall):
            passed = zip(node.kernel.interface.parameters, inputs, strict=True)
            private = [apply(ops.copy, each) if parameter.written else each for parameter, each in passed]
            inputs = arguments.setdefault((id(node.kernel), node.inputs), private)
        new[node] = with_inputs(node, inputs)
    owners: list[Node] = []
    for output in map(new.__getitem__, outputs):
        is_taken = any(memory_of(output) is memory_of(other) for other in owners)
        is_made = isinstance(memory_of(output), (Operation, KernelCall))
        owners.append(output if is_made and not is_taken else apply(ops.copy, output))
    return owners


def _sizes(nodes: Sequence[Node]) -> set[Var]:
    return {var for node in nodes for size in node.shape if isinstance(size, Size) for var in size.poly.variables}


def _size_sources(kernel: FusedKernel, inputs: Sequence[Input]) -> list[Node]:
    """Inputs of the graph whose shapes tell the kernel the sizes that its own inputs do not."""
    used = _sizes([*kernel.inputs, *kernel.operations])
    for operation in kernel.operations:
        operation.map_attributes(lambda size: used.update(size.poly.variables))
    sources: list[Node] = []
    for node in [*kernel.inputs, *inputs]:
        if told := used.intersection(as_poly(size).factor for size in node.shape):
            used -= told
            sources.append(node)
    return [node for node in sources if node not in kernel.inputs]


def plan_steps(
    inputs: Sequence[Input], outputs: Sequence[Node], assumptions: Assumptions, fastmath: bool = False
) -> list[Step]:
    with judged_by(assumptions):
        groups = partition(outputs)
    needed = {*outputs, *(node for group in groups for node in group.reads.difference(group.stored))}
    steps: list[Step] = []
    for group in groups:
        first = group.stored[0]
        if isinstance(first, KernelCall):
            steps.append(Call(first.kernel, first.inputs, [n for n in group.stored if isinstance(n, KernelCall)]))
        elif not group.is_fused:
            steps.append(View(first.inputs, [first]))
        else:
            kernel = FusedKernel(group, [node for node in group.stored if node in needed], assumptions, fastmath)
            kernel.inputs += _size_sources(kernel, inputs)
            if len(groups) == 1:  # then it can stand in for the whole graph
                kernel.inputs = list(dict.fromkeys([*inputs, *kernel.inputs]))
                kernel.outputs = [node for node in dict.fromkeys(outputs) if node in group.stored]
            steps.append(kernel)
    return steps
