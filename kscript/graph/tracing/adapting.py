"""A copy of a function that sees tracers in place of the arrays that it captures and of those that it makes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from kscript.graph.tracing.captures import assigned_names, is_library
from kscript.graph.tracing.numbers import Length
from kscript.graph.tracing.shapes import arange, full
from kscript.graph.tracing.tracer import Tracer, has_traced, lift


def _filled(fill: int) -> Callable[..., Tracer]:
    return lambda shape, dtype=float, order="C": full(shape, fill, dtype or float)


def _converter(real: Callable[..., Any], copies: bool) -> Callable[..., Any]:
    def convert(thing: Any, dtype: Any = None, *args: Any, **options: Any) -> Any:
        if not has_traced(thing) or args or options.keys() - {"copy", "order"}:
            return real(thing, dtype, *args, **options)
        array = lift(thing)
        array = array.astype(dtype or array.dtype, copy=bool(options.get("copy", copies)))
        return np.ravel(array[None]).reshape(array.shape or 1) if real is np.ascontiguousarray else array

    return convert


def _arange(*bounds: Any, **options: Any) -> Any:
    is_symbolic = any(isinstance(bound, Length) for bound in bounds[:2])
    if not is_symbolic or len(bounds) > 2 or options.keys() - {"dtype"} or not all(isinstance(x, int) for x in bounds):
        return np.arange(*(bound.__class__(bound) for bound in bounds[:3]), *bounds[3:], **options)
    start, stop = bounds if len(bounds) == 2 else (0, *bounds)
    places = arange(max(stop - start, 0))
    return (places + start if len(bounds) == 2 else places).astype(options.get("dtype") or np.int64, copy=False)


_CREATORS: dict[str, Callable[..., Any]] = {
    **{"zeros": _filled(0), "empty": _filled(0), "ones": _filled(1), "arange": _arange},
    **{name: _converter(getattr(np, name), name == "array") for name in ("array", "asarray", "asanyarray")},
    "ascontiguousarray": _converter(np.ascontiguousarray, False),
    "full": lambda shape, fill_value, dtype=None, order="C": full(shape, fill_value, dtype),
}


class _Numpy(ModuleType):
    """numpy, with stand-ins for the functions that it gives no array the chance to take over."""

    def __getattr__(self, name: str) -> Any:
        return _CREATORS.get(name) or getattr(np, name)


class _Globals(dict[str, Any]):
    """Reads through to a module's globals. It holds only what the traced code assigns."""

    def __init__(self, real: dict[str, Any], replace: Callable[[Any], Any]) -> None:
        super().__init__({name: value for name, value in real.items() if name.startswith("__")})
        self.real, self._replace = real, replace

    def __missing__(self, name: str) -> Any:
        return self._replace(self.real[name])


class _Adapter:
    def __init__(self, arrays: Mapping[int, Tracer]) -> None:
        creators = {id(getattr(np, name)): stand_in for name, stand_in in _CREATORS.items()}
        self._replaced: dict[int, Any] = {id(np): _Numpy("numpy"), **creators, **arrays}
        self.namespaces: dict[int, _Globals] = {}

    def __call__(self, thing: Any) -> Any:
        if id(thing) in self._replaced:
            return self._replaced[id(thing)]
        if hasattr(type(thing), "get_concrete_function"):
            return self(thing.py_func)
        return self._function(thing) if type(thing) is FunctionType and not is_library(thing) else thing

    def _function(self, real: FunctionType) -> FunctionType:
        namespace = self.namespaces.setdefault(id(real.__globals__), _Globals(real.__globals__, self))
        shared = zip(real.__code__.co_freevars, real.__closure__ or (), strict=True)
        assigned = assigned_names(real)
        cells = [(cell, cell if name in assigned or not self._changes(cell) else CellType()) for name, cell in shared]
        copy = FunctionType(real.__code__, namespace, real.__name__, real.__defaults__, tuple(new for _, new in cells))
        copy.__kwdefaults__, copy.__dict__ = real.__kwdefaults__, real.__dict__
        self._replaced[id(real)] = copy  # before the cells, which may hold the function itself
        for old, new in cells:
            if new is not old:
                new.cell_contents = self(old.cell_contents)
        return copy

    def _changes(self, cell: CellType) -> bool:
        if cell == CellType():
            return False
        value = cell.cell_contents
        return id(value) in self._replaced or type(value) is FunctionType or hasattr(value, "get_concrete_function")


@contextmanager
def adapted(function: Callable[..., Any], arrays: Mapping[int, Tracer]) -> Iterator[Callable[..., Any]]:
    """`arrays` has the tracer for each captured array, by its id. Assignments to globals take effect at the end."""
    adapter = _Adapter(arrays)
    try:
        yield adapter(function)
    finally:
        for namespace in adapter.namespaces.values():
            namespace.real.update({name: value for name, value in namespace.items() if not name.startswith("__")})
