"""Everything besides its arguments that a function could read, and a quick check that none of it has changed.

An array that the function names itself is an input of its graph, which is read afresh at every call. Any other is
compared with a copy. What changes by itself, such as a random generator or a clock, never passes the check.
"""

import ctypes
import dis
import io
import os
import sys
from abc import ABC
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from operator import is_
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, Generic

import numpy as np

from kscript.graph.tracing.tracer import Traced, Tracer
from kscript.ir.dtypes import DTYPES
from kscript.runtime.arguments import Array
from kscript_cpu.callable import NativeCallable

IMMUTABLE = (type(None), type(...), int, float, complex, str, bytes, range, np.generic, np.dtype, np.ufunc)

_LIBRARIES = frozenset({"kscript", "numpy", "scipy", "ml_dtypes", *sys.stdlib_module_names} - {"__main__"})
_RESTLESS = ("numpy.random", "random", "_random", "secrets", "uuid", "time")
_READERS = (os.getenv, np.load, np.loadtxt, np.genfromtxt, np.fromfile)
_UNSEEN_READS = frozenset({"globals", "eval", "exec", "open", "input"})
_LINKS = ("__self__", "__func__", "__wrapped__", "fget", "func", "args", "keywords")
_CONSTRUCTORS = frozenset({"__new__", "__init__", "__post_init__"})
# With these, code can reach a method without naming it.
_REFLECTIONS = frozenset(
    {"getattr", "getattr_static", "getmembers", "attrgetter", "methodcaller", "vars", "type", "replace"}
    | {"__getattribute__", "__dict__", "__class__"}
)
_METHODS = (FunctionType, NativeCallable, classmethod, staticmethod)
_PLAIN_BASES = (object, tuple, ABC, Generic)
_MISSING = object()
_FEW_BYTES = 1 << 15  # which are quicker to copy than to compare in place
_compare_memory = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 3)(("memcmp", ctypes.CDLL(None)))


def _home(thing: object) -> str:
    """The name of the module that defines it."""
    if isinstance(thing, FunctionType):
        return str(thing.__globals__.get("__name__"))
    return (
        thing.__name__ if isinstance(thing, ModuleType) else str(getattr(thing, "__module__", type(thing).__module__))
    )


def is_library(thing: object) -> bool:
    return _home(thing).partition(".")[0] in _LIBRARIES


def is_plain_array(thing: Any) -> bool:
    return type(thing) in (np.ndarray, np.memmap) and thing.dtype.name in DTYPES and thing.dtype.isnative


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def assigned_names(function: FunctionType) -> set[str]:
    return {step.argval for step in _instructions(function.__code__) if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}


def _same_items(items: Any, old: tuple[object, ...]) -> bool:
    return len(items) == len(old) and all(map(is_, items, old))


def same_contents(value: Any, old: Array) -> bool:
    now = np.asarray(value)
    if now.shape != old.shape or now.dtype != old.dtype:
        return False
    if now.nbytes < _FEW_BYTES or not (now.flags.forc and now.strides == old.strides):
        return now.tobytes() == old.tobytes()
    return not _compare_memory(now.ctypes.data, old.ctypes.data, now.nbytes)


class Source:
    """Python expressions over named values, which are compiled because they run at every call."""

    def __init__(self, values: Mapping[str, object] | None = None) -> None:
        self._values = dict(values or {})

    def copy(self) -> "Source":
        return Source(self._values)

    def name(self, value: object) -> str:
        self._values[name := f"v{len(self._values)}"] = value
        return name

    def function(self, parameters: str, expression: str) -> Callable[..., Any]:
        made: Callable[..., Any] = eval(f"lambda {parameters}: {expression}", self._values)
        return made


class Captures:
    """`checks` are conditions in `source`. `arrays` has the name and the value of each array, by its expression."""

    def __init__(self, function: object, others: Iterable[object]) -> None:
        self.source = Source()
        self.checks: list[str] = []
        self.arrays: dict[str, tuple[str, Array]] = {}
        self._pending: deque[tuple[Any, bool]] = deque([(function, True), *((each, False) for each in others)])
        self._seen: dict[tuple[int, bool], object] = {}
        self._names: set[str] = set()
        self._modules: dict[ModuleType, set[str]] = {}
        self._classes: set[tuple[type, bool]] = set()
        self._unnamed_methods: list[tuple[str, object]] = []
        while self._pending:
            while self._pending:
                thing, is_adapted = self._pending.popleft()
                if (id(thing), is_adapted) not in self._seen:
                    self._seen[id(thing), is_adapted] = thing
                    self._visit(thing, is_adapted)
            self._visit_modules()
            self._visit_named_methods()

    def _watch(self, expression: str, value: object, name: str = "", is_adapted: bool = False) -> None:
        """`is_adapted` says that tracing replaces this value, where it is an array or a function."""
        if is_adapted and isinstance(value, np.ndarray) and not isinstance(value, Traced) and is_plain_array(value):
            first = next((known for known, (_, array) in self.arrays.items() if array is value), expression)
            self.arrays.setdefault(first, (name, value))
            kind, shape, dtype = map(self.source.name, (type(value), value.shape, value.dtype))
            fits = f"type({first}) is {kind} and {first}.shape == {shape} and {first}.dtype == {dtype}"
            self.checks.append(fits if first == expression else f"{expression} is {first}")
            return
        if not (isinstance(value, ModuleType) and is_library(value)):
            self.checks.append(f"{expression} is {self.source.name(value)}")
        self._pending.append((value, is_adapted))

    def _entry(self, mapping: Mapping[str, Any], key: str) -> str:
        return f"{self.source.name(mapping)}.get({self.source.name(key)}, {self.source.name(_MISSING)})"

    def _visit_function(self, function: FunctionType, is_adapted: bool) -> None:
        is_adapted = is_adapted and not is_library(function)
        assigned = assigned_names(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != type(cell)():
                place = f"{self.source.name(cell)}.cell_contents"
                self._watch(place, cell.cell_contents, name, is_adapted and name not in assigned)
        self._pending += (
            (value, False) for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        )
        if is_library(function):
            return
        if function.__defaults__:
            self.checks.append(
                "{}.__defaults__ is {}".format(*map(self.source.name, (function, function.__defaults__)))
            )
        steps = list(_instructions(function.__code__))
        self._names.update(step.argval for step in steps if isinstance(step.argval, str))
        self._pending += ((sys.modules.get(step.argval), False) for step in steps if step.opname == "IMPORT_NAME")
        for name in dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")):
            if name in function.__globals__:
                value = function.__globals__[name]
                self._watch(self._entry(function.__globals__, name), value, name, is_adapted and name not in assigned)
            elif name in _UNSEEN_READS:
                self.checks.append("False")
        if vars(function):
            self._pending.append((vars(function), False))

    def _visit_modules(self) -> None:
        """Only the attributes that some code names. A library's functions and numbers stay as they are."""
        for module, done in self._modules.items():
            for name in sorted(self._names - done):
                done.add(name)
                value = np.random if module is np and name == "random" else vars(module).get(name, _MISSING)
                if value is not _MISSING and is_library(module):
                    self._pending.append((value, False))
                elif value is not _MISSING:
                    self._watch(self._entry(vars(module), name), value)

    def _visit_class(self, kind: type) -> None:
        """A method waits until some code names it, so that random weights in `__init__` cost no new traces."""
        is_plain = all(base in _PLAIN_BASES or not is_library(base) for base in kind.__mro__)
        for base in (base for base in kind.__mro__ if not is_library(base) and (base, is_plain) not in self._classes):
            self._classes.add((base, is_plain))
            self._check(_same_items, vars(base).values(), tuple(vars(base).values()))
            for name, value in vars(base).items():
                is_implicit = name.startswith("__") and name not in _CONSTRUCTORS
                if is_plain and not is_implicit and isinstance(value, _METHODS):
                    self._unnamed_methods.append((name, value))
                else:
                    self._pending.append((value, False))

    def _visit_named_methods(self) -> None:
        takes_any = not _REFLECTIONS.isdisjoint(self._names)
        self._pending += ((method, False) for name, method in self._unnamed_methods if takes_any or name in self._names)
        self._unnamed_methods = [each for each in self._unnamed_methods if not takes_any and each[0] not in self._names]

    def _check(self, test: Callable[[Any, Any], bool], now: object, old: object) -> None:
        self.checks.append("{}({}, {})".format(*map(self.source.name, (test, now, old))))

    def _visit_items(self, items: Any) -> None:
        self._check(_same_items, items, tuple(items))
        self._pending += ((item, False) for item in items if isinstance(item, str) or not isinstance(item, IMMUTABLE))

    def _visit(self, thing: Any, is_adapted: bool) -> None:
        if isinstance(thing, Traced) or thing is _MISSING:
            self.checks += ["False"] * isinstance(thing, Tracer)
        elif isinstance(thing, str):
            self._names.add(thing)  # it may be given to getattr
        elif any(thing is reader for reader in _READERS):
            self.checks.append("False")
        elif isinstance(thing, (*IMMUTABLE, io.IOBase)):
            return
        elif any(f"{_home(thing)}.".startswith(f"{module}.") for module in _RESTLESS) or isinstance(thing, Iterator):
            self.checks.append("False")
        elif isinstance(thing, NativeCallable):
            self._pending += [(vars(thing)["py_func"], is_adapted)] if hasattr(thing, "get_concrete_function") else []
        elif isinstance(thing, FunctionType):
            self._visit_function(thing, is_adapted)
        elif isinstance(thing, ModuleType):
            self._modules.setdefault(thing, set())
        elif isinstance(thing, type):
            self._names |= _CONSTRUCTORS if not is_library(thing) else set()
            self._visit_class(thing)
        else:
            self._visit_object(thing)

    def _visit_object(self, thing: Any) -> None:
        is_numbers = hasattr(type(thing), "__array__") or hasattr(type(thing), "tobytes") or type(thing) is bytearray
        if is_numbers and getattr(thing, "dtype", None) != np.dtype(object):
            self._check(same_contents, thing, np.array(thing))
            return
        if isinstance(thing, (tuple, frozenset)):
            self._pending += ((item, False) for item in thing)
        elif isinstance(thing, dict):
            self._visit_items(thing.keys())
            self._visit_items(thing.values())
        elif isinstance(thing, (list, set, deque)):
            self._visit_items(thing)
        elif isinstance(thing, np.ndarray):
            self.checks.append("False")
        if not is_library(thing) or not callable(thing):
            self._visit_class(type(thing))
            self._pending.append((getattr(thing, "__dict__", None), False))
        for kind in type(thing).__mro__:
            for name, member in vars(kind).items():
                if name in _LINKS and is_library(kind):
                    self._pending.append((getattr(thing, name, None), False))
                elif isinstance(member, MemberDescriptorType) and not is_library(kind):
                    read = partial(getattr, thing, name, _MISSING)
                    self._watch(f"{self.source.name(read)}()", read())
        self._pending.append((getattr(thing, "__dict__", {}).get("__wrapped__"), False))
