"""From a graph with static shapes to a `Plan`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kscript.analysis.rewrite import with_sizes
from kscript.driver.workers import prepared
from kscript.graph.graph import Graph
from kscript.graph.kernels import FusedKernel, shared
from kscript.graph.model import Model, Port, Progress
from kscript.graph.nodes import Constant, Node, constant, substituted
from kscript.graph.plan import Launch, Operand, Plan, Spec, arena_offsets, as_bytes, digest_of, place_constants
from kscript.graph.steps import Call, bind_shapes, memory_of, plan_steps, with_copies
from kscript.ir.evaluate import evaluate
from kscript.ir.nodes import Function, Param, Var
from kscript.ops.sizes import volume
from kscript.runtime.arguments import Array
from kscript.target import Target


def _spec(node: Node, shape: Iterable[Any] | None = None) -> Spec:
    return Spec(tuple(map(int, node.shape if shape is None else shape)), node.dtype.name)


def _with_known_values(graph: Graph) -> Graph:
    """Pinned inputs become constants. The captured ones, which are all pinned, are inputs no longer."""
    outputs = substituted(graph.outputs, {graph.inputs[at]: constant(value) for at, value in graph.pins.items()})
    inputs = tuple(node for node in graph.inputs if node.captured is None)
    return replace(graph, inputs=inputs, outputs=tuple(outputs), traced=())


def _label(step: FusedKernel | Call) -> str:
    if isinstance(step, Call):
        return step.kernel.__name__
    heaviest = max(step.operations, key=lambda node: (bool(node.label), node.operator.kind.value))
    return heaviest.label or step.name


def _launch_of(step: FusedKernel | Call, known: dict[Hashable, Function]) -> tuple[Function, list[tuple[Node, Spec]]]:
    """A kernel that allocates no result, and the value for each of its parameters."""
    if isinstance(step, FusedKernel):
        nodes = [*step.inputs, *step.outputs]
        if (structure := step.structure) not in known:
            known[structure] = step.function(returns=False)
        return known[structure], [(node, _spec(node, step.memory_shape(node))) for node in nodes]
    function, made = step.kernel.function, {node.position: node for node in step.outputs}
    scalars = {
        param.value: int(node.value)
        for param, node in zip(function.params, step.inputs, strict=True)
        if isinstance(param.value, Var) and isinstance(node, Constant) and node.dtype.is_integer
    }
    sizes = bind_shapes(function, [node.shape for node in step.inputs], scalars)
    nodes = list(step.inputs)
    for position, result in enumerate(function.results, len(nodes)):
        shape = tuple(evaluate(length, sizes) for length in result.buffer.shape)
        nodes.append(made.get(position) or Node(shape, result.buffer.dtype, (), "unused"))
    function = with_sizes(function, {size: int(value) for size, value in sizes.items()})
    params = (*function.params, *(Param(result.buffer) for result in function.results))
    return replace(function, params=params, results=(), returns_tuple=False), [(node, _spec(node)) for node in nodes]


def compile_plan(graph: Graph, target: Target, progress: Progress = iter) -> Plan:
    graph = _with_known_values(graph).optimize(target)
    outputs = with_copies(graph.outputs)
    steps = plan_steps((), outputs, graph.assumptions, graph.fastmath)
    working = [
        step
        for step in steps
        if isinstance(step, Call) or (isinstance(step, FusedKernel) and any(volume(x.shape) for x in step.outputs))
    ]
    kernels: dict[Any, int] = {}
    functions: dict[Hashable, Function] = {}
    calls = []
    for step in working:
        function, operands = _launch_of(step, functions)
        calls.append((kernels.setdefault(shared(function, target), len(kernels)), operands, _label(step)))
    for _ in zip(progress(list(kernels)), prepared(list(kernels)), strict=True):
        pass

    blocks = {memory_of(node): block for block, node in enumerate([*graph.inputs, *outputs])}
    lives: dict[Node, tuple[int, int, int]] = {}
    digests: dict[Node, str] = {}
    for number, (_, operands, _) in enumerate(calls):
        for owner in (memory_of(node) for node, _ in operands):
            if isinstance(owner, Constant):
                digests[owner] = digests.get(owner) or digest_of(as_bytes(owner.value))
            elif owner not in blocks:
                lives[owner] = (lives.get(owner, (number,))[0], number, _spec(owner).total_bytes)
    offsets, arena_bytes = arena_offsets(list(lives.values()))
    values = {digest: node.value for node, digest in digests.items() if isinstance(node, Constant)}

    def fill(digest: str, memory: Array) -> None:
        memory.view(values[digest].dtype).reshape(values[digest].shape)[...] = values[digest]

    constants = place_constants({digest: value.nbytes for digest, value in values.items()}, fill)
    arena, numbers = len(blocks), {digest: number for number, digest in enumerate(constants, len(blocks) + 1)}
    places = {node: (block, 0) for node, block in blocks.items()}
    places |= {node: (arena, offset) for node, offset in zip(lives, offsets, strict=True)}
    places |= {node: (numbers[digest], 0) for node, digest in digests.items()}
    launches = tuple(
        Launch(kernel, tuple(Operand(*places[memory_of(node)], spec) for node, spec in operands), label)
        for kernel, operands, label in calls
    )
    pins = {at: value.tobytes() for at, value in graph.pins.items() if at < len(graph.inputs)}
    specs = tuple(map(_spec, graph.inputs)), tuple(map(_spec, outputs))
    return Plan(*specs, pins, arena_bytes, constants, tuple(kernels), launches)


class _Resizer:
    """A traced graph as the source of a model, with the arrays that it captures as they are now."""

    archive = None

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._captured = {at: np.array(x.captured) for at, x in enumerate(graph.inputs) if x.captured is not None}

    def _at(self, lengths: Mapping[Var, int]) -> Graph:
        return replace(self._graph.at(lengths), pins={**self._graph.pins, **self._captured})

    def usual_graph(self) -> Graph:
        return self._at(self._graph.assumptions.example)

    def graph_for(self, arrays: Sequence[Array]) -> Graph:
        graph, shapes = self._graph, [array.shape for array in arrays]
        lengths = graph.lengths_of(shapes)
        if lengths is None:
            expected = ", ".join(f"{node.name}: {node.type}" for node in graph.inputs if node.captured is None)
            raise ValueError(f"{graph.name} was traced for {expected}, and does not hold for the shapes {shapes}")
        for at, array in enumerate(arrays):
            if at in graph.pins and array.tobytes() != graph.pins[at].tobytes():
                raise ValueError(f"{graph.name} was traced for {graph.inputs[at].name} = {graph.pins[at]}, not {array}")
        return self._at(lengths)


def build_graph(graph: Graph, target: Target) -> Model:
    ports = [Port(node.name, node.dtype.name, (None,) * node.ndim) for node in graph.inputs if node.captured is None]
    source = _Resizer(graph)
    model = Model(graph.name, ports, [f"output_{n}" for n in range(len(graph.outputs))], target, source)
    model.compile(source.usual_graph())
    return model
