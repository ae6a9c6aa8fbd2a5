"""The record of one run of traced code."""

import inspect
import linecache
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from kscript import errors, ops
from kscript.errors import KernelError, Span
from kscript.graph.assumptions import Assumptions
from kscript.graph.graph import Graph
from kscript.graph.nodes import Constant, Input, Node, apply, ordered, resized
from kscript.graph.stepwise import evaluate
from kscript.ops.sizes import judged_by
from kscript.runtime.arguments import Array

_LIBRARIES = tuple(Path(module.__file__ or "").parent for module in (errors, np))
_current: ContextVar["Trace | None"] = ContextVar("trace", default=None)


def _users_line() -> Span | None:
    frame = inspect.currentframe()
    while frame and any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES)):
        frame = frame.f_back
    if frame is None:
        return None
    file, place = frame.f_code.co_filename, inspect.getframeinfo(frame, 0).positions
    text = linecache.getline(file, frame.f_lineno)
    if place is None or place.lineno != place.end_lineno:
        return Span(file, frame.f_lineno, len(text) - len(text.lstrip()), len(text.rstrip()), text)
    start, stop = (len(text.encode()[:end].decode(errors="ignore")) for end in (place.col_offset, place.end_col_offset))
    return Span(file, frame.f_lineno, start, stop, text)


class TraceError(KernelError, TypeError):
    """Traced code did something that a graph cannot hold."""


class NotKnownError(TraceError):
    """Python asked for a value that exists only when the graph runs."""


def refusal(message: str, hint: str, kind: type[TraceError] = TraceError) -> TraceError:
    return kind(message, _users_line(), hint=hint)


class Trace:
    """`known` has the inputs whose values Python may ask for. Asking pins them: the graph then holds only for those.

    Unless it `owns_arrays`, the trace copies each array that becomes a constant, since its owner may change it.
    """

    def __init__(self, owns_arrays: bool = False) -> None:
        self.owns_arrays = owns_arrays
        self.assumptions = Assumptions()
        self.inputs: list[Input] = []
        self.known: dict[Input, Any] = {}
        self.nodes: list[Node] = []
        self.label = ""
        self._pinned: set[Input] = set()
        self._values: dict[Node, Array] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with judged_by(self.assumptions):
                yield
        finally:
            _current.reset(token)
            self.assumptions.is_open = False

    def apply(self, operator: ops.Operator, *inputs: Node, **attributes: Any) -> Node:
        self.nodes.append(apply(operator, *inputs, label=self.label, **attributes))
        return self.nodes[-1]

    def can_know(self, node: Node) -> bool:
        return all(each in self.known for each in ordered([node]) if isinstance(each, Input))

    def value_of(self, node: Node) -> Array:
        """A read-only array, for a node that `can_know`."""
        if node not in self._values:
            inputs = [each for each in ordered([node]) if isinstance(each, Input)]
            self._pinned.update(inputs)
            if isinstance(node, (Constant, Input)):
                value = node.value if isinstance(node, Constant) else self.known[node]
            else:
                fixed: Any = resized([node], lambda size: self.assumptions.value(size.poly))
                (value,) = evaluate([fixed[node]], {fixed[each]: self.known[each] for each in inputs})
            self._values[node] = np.array(value)
            self._values[node].flags.writeable = False
        return self._values[node]

    def graph(self, name: str, outputs: Sequence[Node], fastmath: bool) -> Graph:
        new: Any = resized([*self.inputs, *self.nodes, *outputs], self.assumptions.resolved)
        pins = {at: np.array(self.known[node]) for at, node in enumerate(self.inputs) if node in self._pinned}
        inputs, results, nodes = (tuple(map(new.get, group)) for group in (self.inputs, outputs, self.nodes))
        return Graph(name, inputs, results, self.assumptions, pins, fastmath, nodes)


def running_trace() -> Trace | None:
    return _current.get()


def current() -> Trace:
    trace = _current.get()
    if trace is None:
        raise refusal("this traced value is used outside the call that made it", "Return it from the function instead.")
    return trace
