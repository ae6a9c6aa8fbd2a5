"""`Graph`: array operations on named inputs."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kscript.graph import display, passes
from kscript.graph.assumptions import Assumptions, value_at
from kscript.graph.kernels import FusedKernel
from kscript.graph.nodes import Input, KernelCall, Node, Operation, ordered, resized
from kscript.graph.steps import Step, plan_steps
from kscript.ir.nodes import Var
from kscript.ops.sizes import is_static, judged_by
from kscript.runtime.arguments import Array
from kscript.target import Target, as_target

if TYPE_CHECKING:
    from kscript.graph.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """It holds only for sizes that `assumptions` admits, and for the values in `pins`, which are keyed by input.

    `traced` has every operation in the order in which it was written, also those that no output needs.
    """

    name: str
    inputs: tuple[Input, ...]
    outputs: tuple[Node, ...]
    assumptions: Assumptions = field(default_factory=Assumptions)
    pins: Mapping[int, Array] = field(default_factory=dict)
    fastmath: bool = False
    traced: tuple[Node, ...] = ()

    @functools.cached_property
    def operations(self) -> list[Node]:
        """Each has a `name`, `inputs`, a `shape` and a `dtype`, and comes after those that it reads."""
        return [node for node in ordered([*self.traced, *self.outputs]) if isinstance(node, (Operation, KernelCall))]

    @functools.cached_property
    def steps(self) -> list[Step]:
        return plan_steps(self.inputs, self.outputs, self.assumptions, self.fastmath)

    @property
    def kernels(self) -> list[FusedKernel]:
        """The kernels that its operations fuse into. Each has its `operations`, its `kernel` and a `schedule()`."""
        return [step for step in self.steps if isinstance(step, FusedKernel)]

    def optimize(self, target: str | Target | None = None) -> "Graph":
        """An equivalent graph with less to do. With a target and static shapes, layouts and weights suit it too."""
        with judged_by(self.assumptions):
            outputs = passes.optimized(self.outputs, self.fastmath)
            if target is not None and all(is_static(node.shape) for node in self.inputs):
                from kscript.graph.layouts import laid_out

                outputs = laid_out(outputs, as_target(target), self.fastmath)
        return replace(self, outputs=tuple(outputs), traced=())

    def lengths_of(self, shapes: Sequence[Sequence[int]]) -> dict[Var, int] | None:
        """The sizes for inputs of these shapes, or None if the graph does not hold for them."""
        own = [node for node in self.inputs if node.captured is None]
        if [len(shape) for shape in shapes] != [node.ndim for node in own]:
            return None
        if not self.assumptions.example:
            return {} if [tuple(shape) for shape in shapes] == [node.shape for node in own] else None
        lengths = dict(zip(self.assumptions.example, (size for shape in shapes for size in shape), strict=True))
        return lengths if self.assumptions.admits(lengths) else None

    def at(self, lengths: Mapping[Var, int]) -> "Graph":
        """The graph with its sizes fixed."""
        new: Any = resized([*self.inputs, *self.outputs], lambda size: value_at(size.poly, lengths))
        inputs, outputs = tuple(map(new.get, self.inputs)), tuple(map(new.get, self.outputs))
        return Graph(self.name, inputs, outputs, pins=self.pins, fastmath=self.fastmath)

    def build(self, target: str | Target = "cpu") -> "Model":
        """A callable that is compiled for each shape of its inputs, now for those that the graph was made with."""
        from kscript.graph.compiler import build_graph

        return build_graph(self, as_target(target))

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_svg_(self) -> str:
        return display.svg(self)
