"""`Model`: a graph built for a target."""

from __future__ import annotations

import io
import operator
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from kscript.graph.plan import Plan
from kscript.graph.runners import DeviceRunner, HostRunner
from kscript.ir.dtypes import DTYPES
from kscript.ir.limits import deep_recursion
from kscript.runtime.arguments import check_array, host_array, scalar
from kscript.runtime.arrays import DeviceArray
from kscript.runtime.files import FilePath, replace_file
from kscript.runtime.interface import Interface, Parameter
from kscript.target import Target

if TYPE_CHECKING:
    from zipfile import ZipFile

    from kscript.graph.graph import Graph

Progress: TypeAlias = Callable[[Sequence[Any]], Iterable[Any]]

_MOST_PLANS = 256


class Port(NamedTuple):
    """An input. A length is a number, a name or None, and without a `shape` even the rank is free."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        lengths = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.name}: {self.dtype}[{', '.join(lengths)}]"

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def admits(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(not isinstance(size, int) or size == given for size, given in zip(self.shape, shape, strict=True))
        )


def shapes_at(ports: Sequence[Port], sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """The shape of each input, given its named lengths. Any other free length is 1."""
    names = {size: None for port in ports for size in port.shape or () if isinstance(size, str)}
    for name, size in sizes.items():
        if name not in names:
            raise ValueError(f"no input has the dimension {name}; the named ones are: {', '.join(names) or 'none'}")
        if operator.index(size) < 0:
            raise ValueError(f"the dimension {name} cannot be {size}")
    return [tuple(n if isinstance(n, int) else int(sizes.get(n or "", 1)) for n in port.shape or ()) for port in ports]


class Source(Protocol):
    """Gives a model its graph for each new shape. A saved model takes the members of `archive` along."""

    @property
    def archive(self) -> ZipFile | None: ...

    def graph_for(self, arrays: Sequence[Any]) -> Graph: ...

    def usual_graph(self) -> Graph | None:
        """The one to compile when no call has shown which is wanted."""


class Layer(NamedTuple):
    """One launch of a kernel, and the median of its times."""

    name: str
    kernel: str
    shape: tuple[int, ...]
    seconds: float


class Model:
    """Call it with its `inputs`, by position or by name. It is compiled for each of their shapes on first use."""

    def __init__(
        self, name: str, inputs: Sequence[Port], outputs: Sequence[str], target: Target, source: Source | None
    ) -> None:
        self.__name__, self.inputs, self.outputs = name, tuple(inputs), tuple(outputs)
        self.target, self.source = target, source
        self.plans: list[Plan] = []
        self._interface = Interface(name, tuple(Parameter(port.name, DTYPES[port.dtype], 0) for port in inputs))
        self._runners: dict[Plan, HostRunner | DeviceRunner] = {}
        self._by_types: dict[object, HostRunner | DeviceRunner] = {}  # the shapes and types that passed every check

    def _checked(self, port: Port, value: Any) -> Any:
        parameter = Parameter(port.name, DTYPES[port.dtype], 0)
        if isinstance(value, (int, float)) and not port.shape and not isinstance(value, np.generic):
            return scalar(self.__name__, parameter, value)
        stays = isinstance(value, DeviceArray) and self.target.kind != "cpu"
        array = value if stays else host_array(self.__name__, parameter, value)
        check_array(self.__name__, parameter._replace(rank=array.ndim), value.memory.view() if stays else array)
        if not port.admits(array.shape):
            raise ValueError(f"{self.__name__} takes {port}, but got the shape {array.shape}")
        return array

    def _converted(self, port: Port, value: Any) -> Any:
        """numpy's own protocol is much the quicker. What it refuses, DLPack takes or explains."""
        if (
            hasattr(value, "__dlpack__")
            and hasattr(value, "__array__")
            and not isinstance(value, (np.ndarray, DeviceArray))
        ):
            with suppress(RuntimeError, TypeError):
                return np.asarray(value)
        return self._checked(port, value)

    def _find(self, arrays: Sequence[Any]) -> Plan | None:
        shapes = [array.shape for array in arrays]
        for plan in reversed(self.plans):
            if shapes == [spec.shape for spec in plan.inputs] and all(
                np.asarray(arrays[at]).tobytes() == data for at, data in plan.pins.items()
            ):
                return plan
        return None

    def compile(self, graph: Graph, progress: Progress = iter) -> Plan:
        """Add a plan for one of its source's graphs."""
        from kscript.graph.compiler import compile_plan

        plan = compile_plan(graph, self.target, progress)
        self.plans = [*self.plans, plan][-_MOST_PLANS:]
        self._runners = {kept: runner for kept, runner in self._runners.items() if kept in self.plans}
        self._by_types = {}
        return plan

    def plan_for(self, arrays: Sequence[Any], progress: Progress = iter) -> Plan:
        """The plan that serves these arrays, which is compiled now if there is none."""
        if plan := self._find(arrays):
            return plan
        if self.source is None:
            known = " and ".join(str([spec.shape for spec in each.inputs]) for each in self.plans)
            given = [array.shape for array in arrays]
            raise ValueError(f"{self.__name__} was saved for the shapes {known}, and does not serve these: {given}")
        with deep_recursion():
            return self._find(arrays) or self.compile(self.source.graph_for(arrays), progress)

    def bind(self, /, *args: Any, **kwargs: Any) -> list[Any]:
        """A checked array for each input."""
        values = self._interface.bind(args, kwargs)
        return [self._checked(port, value) for port, value in zip(self.inputs, values, strict=True)]

    def _runner(self, plan: Plan) -> HostRunner | DeviceRunner:
        if (runner := self._runners.get(plan)) is None:
            runner = HostRunner(plan) if self.target.kind == "cpu" else DeviceRunner(plan, self.target.kind)
            self._runners = {**self._runners, plan: runner}
        return runner

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = args if len(args) == len(self.inputs) and not kwargs else self._interface.bind(args, kwargs)
        arrays = [x if type(x) is np.ndarray else self._converted(self.inputs[at], x) for at, x in enumerate(given)]
        types = tuple([(x.shape, x.dtype) for x in arrays])
        if (runner := self._by_types.get(types)) is None:
            plan = self.plan_for(self.bind(*arrays))
            runner = self._runner(plan)
            if not plan.pins:
                self._by_types[types] = runner
        results = runner.run(arrays)
        return results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *args: Any, repeats: int = 10, **kwargs: Any) -> list[Layer]:
        """The time of each launch in a call with these inputs."""
        arrays = self.bind(*args, **kwargs)
        plan = self.plan_for(arrays)
        runs: list[list[float]] = [[] for _ in range(repeats)]
        for seconds in runs:
            self._runner(plan).run(arrays, seconds)
        return [
            Layer(label, plan.kernels[kernel].__name__, operands[-1].spec.shape, statistics.median(seconds))
            for (kernel, operands, label), seconds in zip(plan.launches, zip(*runs, strict=True), strict=True)
        ]

    def _to_bytes(self) -> memoryview:
        from kscript.graph.storage import model_bytes

        if not self.plans and self.source is not None and (graph := self.source.usual_graph()):
            self.compile(graph)
        return model_bytes(self)

    def save(self, path: FilePath) -> None:
        """Write one file that `ks.load` reads: the weights, and the code for each shape so far."""
        replace_file(path, [self._to_bytes()])

    def __reduce__(self) -> tuple[Any, ...]:
        from kscript.graph.storage import load_model

        return load_model, (io.BytesIO(self._to_bytes()),)

    def __repr__(self) -> str:
        return f"<model {self.__name__}({', '.join(map(str, self.inputs))}) for {self.target.kind}>"
