"""The kernel of a group of fused operations: their formulas, composed."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from kscript import ops, te
from kscript.driver.backends import compiled_for
from kscript.driver.kernel import Kernel
from kscript.graph.assumptions import Assumptions
from kscript.graph.fusion import Group, is_literal
from kscript.graph.nodes import Constant, Input, Node, Operation, exact, made_by, ordered
from kscript.ir.equality import content_hash
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Assert, Expr, Function
from kscript.ops import Kind
from kscript.ops.movement import side_by_side
from kscript.ops.sizes import Shape, Size, judged_by, volume
from kscript.target import Target

if TYPE_CHECKING:
    from kscript.driver.schedule import Schedule

_NAMED_OPERATIONS = 4
_LONG_ROW, _MOST_PARTS = 16, 16
_DISCONTINUOUS = ("floor", "ceil", "trunc", "rint", "sign", "remainder", "fmod", "floor_divide")


@dataclass(frozen=True)
class _Content:
    digest: str
    function: Function = field(compare=False)


@functools.lru_cache(maxsize=1024)
def _shared(content: _Content, target: Target | None) -> Any:
    return Kernel(content.function) if target is None else compiled_for(Kernel(content.function), target)


def shared(function: Function, target: Target | None = None) -> Any:
    """The one `Kernel` of all equal functions, or with a target its one `Compiled`, which may have no code yet."""
    return _shared(_Content(content_hash(function), function), target)


def _joins_long_rows(node: Operation) -> bool:
    if node.operator is not ops.concatenate or node.attributes["axis"] != node.ndim - 1:
        return False
    lengths = [part.shape[-1] for part in node.inputs]
    return len(lengths) <= _MOST_PARTS and any(isinstance(size, Size) or size >= _LONG_ROW for size in lengths)


class FusedKernel:
    """`operations`, computed by one kernel that reads `inputs` and writes `outputs`."""

    def __init__(self, group: Group, outputs: Sequence[Node], assumptions: Assumptions, fastmath: bool) -> None:
        self._stored, self._assumptions = set(group.stored), assumptions
        outside = group.reads - self._stored
        self._nodes = ordered(group.stored, outside.__contains__)
        self.operations = [node for node in self._nodes if isinstance(node, Operation) and node not in outside]
        self.inputs = [node for node in self._nodes if node in outside and not is_literal(node)]
        self.outputs = list(outputs)
        computing = [node for node in self.operations if node.operator.kind is not Kind.MOVEMENT] or self.operations
        self.name = "_".join(list(dict.fromkeys(node.name for node in computing))[:_NAMED_OPERATIONS])
        self._packed = next(
            (node for node in self.operations if made_by(node, ops.packed_conv, ops.packed_matmul)), None
        )
        # A last bit that differs could grow into a whole step of a function that is not continuous.
        is_smooth = all(node.dtype.is_float and node.name not in _DISCONTINUOUS for node in self.operations)
        self._fastmath = fastmath and is_smooth

    def memory_shape(self, node: Node) -> Shape:
        """How the kernel sees a value. Around packed weights it has their panels, and one axis of rows."""
        if self._packed is None:
            return node.shape
        weights, shape = self._packed.inputs[1], node.shape
        has_same_rows = bool(shape) and exact(shape[:-1]) == exact(self._packed.shape[:-1])
        if self._packed.operator is ops.packed_matmul and has_same_rows:
            shape = (volume(shape[: 2 - weights.ndim]), *shape[2 - weights.ndim :])
        if node in self._stored and has_same_rows and node.shape[-1] == self._packed.shape[-1]:
            shape = (*shape[:-1], shape[-1] // weights.shape[-1], weights.shape[-1])
        return shape

    def _parameter(self, node: Node, position: int, named: bool) -> tuple[te.Tensor | te.Formula, ops.Array]:
        name = node.name if named and isinstance(node, Input) else f"x{position}"
        if named and isinstance(node, Input) and node.scalar:
            number = te.scalar(node.dtype, name)
            return number, ops.scalar(number)
        tensor = ops.placeholder(self.memory_shape(node), node.dtype, name)
        return tensor, ops.reshape(ops.of_tensor(tensor), shape=node.shape)

    def _array(self, node: Node, arrays: dict[Node, ops.Array], tensors: dict[Node, te.Tensor]) -> ops.Array:
        if isinstance(node, Constant):
            return ops.broadcast_to(ops.scalar(te.const(node.value.flat[0])), shape=node.shape)
        assert isinstance(node, Operation)
        array = node.operator(*(arrays[operand] for operand in node.inputs), **node.attributes)
        if node not in self._stored:
            return array
        if node in self.outputs and _joins_long_rows(node):
            array = ops.of_tensor(side_by_side([arrays[operand] for operand in node.inputs], node.shape))
        if array.tensor is None and not array.tile:
            array = ops.reshape(array, shape=self.memory_shape(node))
        if array.tensor is None and node not in self.outputs:
            return ops.reshape(ops.stored(array, node.name), shape=node.shape)
        tensors[node] = array.tensor or ops.to_tensor(array, node.name)
        return ops.reshape(ops.of_tensor(tensors[node]), shape=node.shape)

    @property
    def structure(self) -> Hashable:
        """Equal for kernels that compute the same from other operands."""
        numbers = {node: number for number, node in enumerate(dict.fromkeys([*self.inputs, *self._nodes]))}

        def origin(node: Node) -> Hashable:
            if node in self.inputs:
                return None
            if isinstance(node, Constant):
                return node.value.tobytes()
            assert isinstance(node, Operation)
            operands = tuple(map(numbers.get, node.inputs))
            return node.operator, exact(sorted(node.attributes.items())), operands, node in self._stored

        values = ((exact(node.shape), node.dtype, origin(node)) for node in numbers)
        return self._fastmath, tuple(map(numbers.get, self.outputs)), *values

    def function(self, returns: bool) -> Function:
        """With `returns`, it takes scalars as numbers and allocates its outputs. Otherwise all are arrays passed in."""
        with deep_recursion(), judged_by(self._assumptions):
            parameters = {node: self._parameter(node, at, returns) for at, node in enumerate(self.inputs)}
            arrays = {node: array for node, (_, array) in parameters.items()}
            tensors: dict[Node, te.Tensor] = {}
            for node in self._nodes:
                if node not in arrays:
                    arrays[node] = self._array(node, arrays, tensors)
            given, made = [given for given, _ in parameters.values()], [tensors[node] for node in self.outputs]
            if returns:
                return te.to_function(given, self.name, self._fastmath, made)
            return te.to_function([*given, *made], self.name, self._fastmath)

    def kernel_for(self, conditions: Iterable[Expr]) -> Kernel:
        """A kernel that declines the sizes at which a condition fails."""
        function = self.function(returns=True)
        results = tuple(replace(result, scalar=not result.buffer.shape) for result in function.results)
        requires = (*function.requires, *(Assert(condition, "", "decline") for condition in conditions))
        kernel: Kernel = shared(replace(function, results=results, requires=requires))
        return kernel

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self.kernel_for(())

    def schedule(self) -> "Schedule":
        """Its loops as they are written. `ks.auto_schedule(self.kernel)` gives the schedule that runs."""
        from kscript.driver.schedule import Schedule

        return Schedule(self.kernel)

    def __repr__(self) -> str:
        return f"<kernel {self.name} of {', '.join(node.name for node in self.operations)}>"
