"""`@ks.function`."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, overload

from kscript.graph.concrete import MISS, Arguments, ConcreteFunction, Shortcut
from kscript.graph.tracing.trace import running_trace
from kscript.ir.limits import deep_recursion
from kscript_cpu.callable import NativeCallable, native_calls, share_entry

_MOST_TRACES = 128
_MOST_SHORTCUTS = 8


@native_calls
class Function(NativeCallable):
    """numpy code that is traced once for each signature, and runs as fused kernels. `py_func` is the code itself."""

    def __init__(self, py_func: Callable[..., Any], fastmath: bool = False) -> None:
        functools.update_wrapper(self, py_func, updated=())
        self.py_func = py_func
        self._fastmath = fastmath
        self._traces: list[ConcreteFunction] = []
        self._shortcuts: tuple[Shortcut, ...] = ()
        self._entered: dict[int, object] = {}  # another thread may still be inside any of them

    def _trace_for(self, arguments: Arguments) -> tuple[ConcreteFunction, list[Any]]:
        """With the arrays that it captures."""
        stale = []
        for trace in self._traces:
            if trace.signature == arguments.signature and trace.serves(arguments):
                if trace.is_current():
                    return trace, trace.captured()
                stale.append(trace)
        with deep_recursion():
            trace = ConcreteFunction(self.py_func, arguments, self._fastmath)
            self._traces = [trace, *(old for old in self._traces if old not in stale)][:_MOST_TRACES]
        return trace, trace.first_captured

    def get_concrete_function(self, /, *args: Any, **kwargs: Any) -> ConcreteFunction:
        """The trace that serves these arguments. Nothing is compiled until it is called."""
        return self._trace_for(Arguments(args, kwargs))[0]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Only the calls that the native entry does not take come here."""
        for shortcut in self._shortcuts:
            if (result := shortcut(args, kwargs)) is not MISS:
                return result
        if running_trace():
            return self.py_func(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        trace, captured = self._trace_for(arguments)
        result = trace.route(arguments.shapes)(*arguments.leaves, *captured)
        self._shortcuts = tuple(dict.fromkeys([trace.shortcut(arguments), *self._shortcuts]))[:_MOST_SHORTCUTS]
        if kernel := trace.native():
            self._entered[id(kernel)] = kernel
            share_entry(kernel, self)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return str(self.py_func.__qualname__)

    def __repr__(self) -> str:
        return f"<traced function {getattr(self.py_func, '__name__', self.py_func)}>"


@overload
def function(py_func: Callable[..., Any], /, *, fastmath: bool = False) -> Function: ...
@overload
def function(*, fastmath: bool = False) -> Callable[[Callable[..., Any]], Function]: ...
def function(py_func: Callable[..., Any] | None = None, /, *, fastmath: bool = False) -> Any:
    """Trace numpy code into a graph, and run it as fused kernels. `fastmath` lets floats be rearranged."""
    if py_func is None:
        return functools.partial(function, fastmath=fastmath)
    if not callable(py_func):
        raise TypeError(f"ks.function takes a function, not {py_func!r}")
    return Function(py_func, bool(fastmath))
