"""Kernels with parameters that have no annotation, and so take their types from each call."""

from __future__ import annotations

import ast
import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from kscript.driver.choosing import Choosing
from kscript.driver.kernel import Kernel, from_source
from kscript.driver.spreading import Constant, is_special, leaves, typed_source
from kscript.errors import KernelError
from kscript.ir.dtypes import DTYPES
from kscript.script.annotations import Buffer, ElementType
from kscript.script.containers import Container
from kscript.script.source import Source
from kscript.target import Target
from kscript_cpu.callable import native_calls
from kscript_cpu.selector import Spread, is_constant

Signature = tuple[object, ...]
Picker = Callable[[Kernel], Callable[..., Any]]


def _describe(name: str, value: Any) -> object:
    """The annotation that suits a value."""
    if isinstance(value, tuple):
        return tuple(_describe(f"{name}[{n}]", item) for n, item in enumerate(value))
    if is_constant(value):
        return Constant(value)
    if isinstance(value, (list, dict)):
        from kscript.driver.containers import Dict, List

        value = List(value) if isinstance(value, list) else Dict(value)
    if isinstance(value, Container):
        return type(value)
    if isinstance(value, (np.generic, np.ndarray)) or hasattr(value, "__dlpack__"):
        dtype = DTYPES.get(str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch."))
        if dtype is None:
            raise TypeError(f"{name} has the type {value.dtype}, but the element types are {', '.join(DTYPES)}")
        return ElementType(dtype) if isinstance(value, np.generic) else Buffer((None,) * len(value.shape), dtype)
    for kind in (bool, int, float):
        if isinstance(value, kind):
            return kind
    raise TypeError(f"{name} must be an array, a number, a list, a dict or a tuple, but got {type(value).__name__}")


def _lengths_of_one(value: Any) -> tuple[int | None, ...]:
    return tuple(1 if length == 1 else None for length in value.shape)


def _broadcasts(typed: Kernel, arguments: Mapping[str, Any]) -> bool:
    """Whether the kernel needs an axis to have some length, which this call leaves to broadcasting from 1."""
    from kscript.ir.nodes import Assert, Compare, Const
    from kscript.ir.traverse import find, subexpressions

    function = typed.function
    ones = {
        size
        for param in function.params
        for size, length in zip(
            getattr(param.value, "shape", ()), getattr(arguments.get(param.name), "shape", ()), strict=False
        )
        if length == 1 and not isinstance(size, Const)
    }
    checks = (
        check.condition for check in find(Assert, (*function.requires, *function.body)) if check.failure == "value"
    )
    return any(
        isinstance(test, Compare) and test.op == "eq" and (test.left in ones) != (test.right in ones)
        for test in subexpressions(*checks)
    )


def _fingerprint(value: Any) -> object:
    """Quick to take, and the same only for values that lead to one typed kernel."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, _lengths_of_one(value) if 1 in value.shape else value.ndim
    if kind is int or kind is float:
        return kind
    if isinstance(value, tuple):
        return tuple, *map(_fingerprint, value)
    if isinstance(value, (list, dict)):
        return kind, frozenset(map(type, value)), isinstance(value, dict) and frozenset(map(type, value.values()))
    if kind is str:
        return kind, value
    described = _describe("", value)
    return kind, described, isinstance(described, Buffer) and _lengths_of_one(value)


@native_calls
class _ByTypes(Choosing):
    """Calls that the native entry cannot tell apart, such as those with plain lists, are looked up in Python."""

    def _callee(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        raise NotImplementedError

    @functools.cached_property
    def _callees(self) -> dict[object, Callable[..., Any]]:
        return {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            key = *kwargs, _fingerprint((*args, *kwargs.values()))
        except TypeError:  # which the callee explains, by the parameter's name
            return self._callee(args, kwargs)(*args, **kwargs)
        if (callee := self._callees.get(key)) is None:
            callee = self._callees[key] = self._callee(args, kwargs)
            self._remember(args, kwargs, callee)
        return callee(*args, **kwargs)


@native_calls
class InferredKernel(_ByTypes, Kernel):
    """Holds one typed kernel for each of its `signatures`."""

    source: Source

    def __init__(self, source: Source, fastmath: bool, auto: bool) -> None:
        self._start(source.name, self._refuse, source)
        self._options = fastmath, auto
        self._typed: dict[Signature, Kernel] = {}
        self._chosen: dict[object, Kernel] = {}

    def _refuse(self) -> NoReturn:
        raise TypeError(
            f"{self.__name__} has no types until it is called, because {', '.join(self.source.untyped)} "
            f"{'have' if self.source.untyped[1:] else 'has'} no annotation. "
            f"Take the typed kernel for some arguments with {self.__name__}.specialize(*example_args)."
        )

    @functools.cached_property
    def _python_signature(self) -> inspect.Signature:
        source, args = self.source, self.source.tree.args
        if len(source.defaults) == len([*args.defaults, *filter(None, args.kw_defaults)]) and not (
            args.vararg or args.kwarg
        ):
            return source.signature(source.defaults)  # so that a cached kernel needs no parser
        from kscript.script.parser.signature import default_values

        return source.signature(default_values(source))

    @property
    def signatures(self) -> list[Signature]:
        """The types of the parameters without annotations, for each typed kernel so far."""
        return list(self._typed)

    def _for_signature(self, signature: Signature) -> Kernel:
        if signature not in self._typed:
            inferred = dict(zip(self.source.untyped, signature, strict=True))
            try:
                self._typed.setdefault(signature, from_source(typed_source(self.source, inferred), *self._options))
            except KernelError as error:
                if special := [f"{name}={kind!r}" for name, kind in inferred.items() if is_special(kind)]:
                    raise TypeError(f"{self.__name__} cannot be called with {', '.join(special)}: {error}") from None
                raise
        return self._typed[signature]

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], Signature]:
        try:
            bound = self._python_signature.bind(*args, **kwargs)
            given = set(bound.arguments)
            bound.apply_defaults()
            return bound.arguments, tuple(
                Constant(value) if isinstance(value, tuple) and name not in given else _describe(name, value)
                for name, value in bound.arguments.items()
                if name in self.source.untyped
            )
        except TypeError as error:
            raise TypeError(f"{self.__name__}: {error}") from None

    def serving(self, args: Sequence[Any], kwargs: Mapping[str, Any], pick: Picker) -> Callable[..., Any]:
        """What `pick` makes of the typed kernel, as a callable of these very arguments."""
        arguments, signature = self._bind(args, kwargs)
        typed = self._kernel_for(arguments, signature)
        callee, kinds = pick(typed), dict(zip(self.source.untyped, signature, strict=True))
        given = {*list(arguments)[: len(args)], *kwargs}
        if not any(is_special(kinds.get(name)) for name in given):
            return callee
        names, defaults = list(arguments), {name: x for name, x in arguments.items() if name not in given}

        def values(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
            named = {**dict(zip(names, args, strict=False)), **defaults, **kwargs}
            return [leaf for name in names for leaf in leaves(kinds.get(name), named[name])]

        return Spread(callee, values, tuple(sys.intern(x.name) for x in typed.interface.parameters if x.keyword_only))

    def _callee(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        return self.serving(args, kwargs, lambda typed: typed)

    def _kernel_for(self, arguments: Mapping[str, Any], signature: Signature) -> Kernel:
        values = [arguments[name] for name in self.source.untyped]
        exact = tuple(
            Buffer(_lengths_of_one(value), kind.dtype) if isinstance(kind, Buffer) else kind
            for kind, value in zip(signature, values, strict=True)
        )
        if exact not in self._chosen:
            typed = self._for_signature(signature)
            needs_exact = exact != signature and _broadcasts(typed, arguments)
            self._chosen[exact] = self._for_signature(exact) if needs_exact else typed
        return self._chosen[exact]

    def for_call(self, device: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        return self.serving(args, kwargs, lambda typed: typed.for_device(device))

    def specialize(self, /, *args: Any, **kwargs: Any) -> Kernel:
        """The typed kernel that a call with these arguments runs, which can be printed and scheduled.

        It takes each item of a tuple as a parameter, and has none for None, a string, a type or a function.
        """
        return self._kernel_for(*self._bind(args, kwargs))

    @property
    def py_func(self) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.serving(args, kwargs, lambda typed: typed.py_func)(*args, **kwargs)

    def build(self, target: Target) -> Callable[..., Any]:
        """What `ks.build` gives. It compiles for each signature at the first call with it."""
        return _Built(self, target)

    def script(self) -> str:
        """The source as it was written. Blocks show in the script of a typed kernel."""
        return ast.unparse(self.source.tree) + "\n"

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}({', '.join(self._python_signature.parameters)}) with inferred types>"

    def __reduce__(self) -> Any:
        """By its source, or if that captures something unusual, by name like a function."""
        import cloudpickle

        from kscript.driver.closure import close

        if closed := close(self.source):
            return _unpickle, (cloudpickle.dumps((closed.source, *self._options)),)
        return getattr(self, "__qualname__", self.__name__)


def _unpickle(data: bytes) -> InferredKernel:
    return InferredKernel(*pickle.loads(data))


@native_calls
class _Built(_ByTypes):
    def __init__(self, kernel: InferredKernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self._built: dict[int, Callable[..., Any]] = {}

    def _callee(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        return self.kernel.serving(args, kwargs, self._build)

    def _build(self, typed: Kernel) -> Callable[..., Any]:
        from kscript.driver.build import build

        if id(typed) not in self._built:
            self._built[id(typed)] = build(typed, self.target)
        return self._built[id(typed)]

    def _needs_types(self, *_: object) -> NoReturn:
        self.kernel._refuse()

    save = export_c = source = _needs_types

    def __reduce__(self) -> tuple[Any, ...]:
        from kscript.driver.backends import portable
        from kscript.driver.build import build

        return build, (self.kernel, portable(self.target))
