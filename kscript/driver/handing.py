"""Kernels that take lists and dicts, make them, or return a parameter.

Python provides the containers and puts the result together. What it calls is a kernel on arrays like any other.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kscript.driver.backends import compiled_class
from kscript.driver.compiled import Compiled
from kscript.driver.kernel import Kernel
from kscript.errors import KernelError
from kscript.ir.containers import ContainerType
from kscript.runtime.files import FilePath
from kscript.runtime.interface import Parameter
from kscript.target import Target


def _on_arrays(kernel: Kernel) -> Kernel:
    function = kernel.function
    params = tuple(replace(param, made=False, keyword_only=False) for param in function.params)
    return Kernel(replace(function, params=params, handed_back=(), returns_tuple=True))


class Handing(Compiled):
    def __init__(self, built: Kernel, target: Target, original: Kernel | None = None) -> None:
        super().__init__(built, target, original)
        function = self.kernel.function
        self._kinds: dict[int, ContainerType] = {
            at: kind for at, param in enumerate(function.params) if (kind := getattr(param.value, "container", None))
        }
        if self._kinds and target.kind != "cpu":
            names = ", ".join(function.params[at].name for at in self._kinds)
            raise KernelError(
                f"{self.__name__} cannot be built for {target.kind!r}: lists and dicts ({names}) work only on the CPU",
                hint="Write into an array of the largest size that you need, and return the count beside it.",
            )
        self._inner = compiled_class(target.kind)(_on_arrays(built), target, _on_arrays(self.kernel))
        self._handed_back, self._returns_tuple = function.handed_back, function.returns_tuple

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self.interface.bind(args, kwargs)
        results = list(self._call_with_containers(values) if self._kinds else self._inner(*values))
        for back in self._handed_back:
            results.insert(back.position, np.array(values[back.param]) if back.as_array else values[back.param])
        return tuple(results) if self._returns_tuple else results[0] if results else None

    def _container(self, parameter: Parameter, kind: ContainerType, value: object) -> Any:
        from kscript.driver.containers import Stored, new

        if isinstance(value, list if kind.key is None else dict):
            return new(kind.kind, kind, value)
        if not isinstance(value, Stored) or value.kind != kind.kind or value.type not in (None, kind):
            got = value.type or value.kind if isinstance(value, Stored) else type(value).__name__
            raise TypeError(f"{self.__name__}: {parameter.name} must be a {kind}, but got a {got}")
        return value

    def _check_distinct(self, given: Mapping[int, object]) -> None:
        parameters = self.interface.parameters
        for first, second in self.interface.conflicts():
            if first in given and given[first] is given.get(second):
                one, other = parameters[first].name, parameters[second].name
                raise ValueError(f"{self.__name__}: {one} and {other} are one container, and {other} is changed")

    def _call_with_containers(self, values: list[Any]) -> Sequence[Any]:
        """Adds to `values` the containers that the kernel makes. A plain list or dict is copied in and out."""
        from kscript.driver.containers import new

        parameters, given = self._inner.interface.parameters, {at: values[at] for at in self._kinds if at < len(values)}
        if len(given) > 1:
            self._check_distinct(given)
        values += [new(kind.kind, kind) for at, kind in self._kinds.items() if at not in given]
        arguments = values.copy()
        with ExitStack() as held:
            for at in sorted(self._kinds, key=lambda at: id(values[at])):  # one order of locks, so no deadlock
                container = self._container(parameters[at], self._kinds[at], values[at])
                held.enter_context(container.storage.lock)
                container.type, arguments[at] = self._kinds[at], container.storage.handle
                held.callback(_copy_back, container, values[at], parameters[at].written)
            results: Sequence[Any] = self._inner(*arguments)
            return results

    def variants(self) -> list[Compiled]:
        return [self]

    def prepare(self) -> None:
        self._inner.prepare()

    def source(self, kind: str = "llvm") -> str:
        return self._inner.source(kind)

    def to_bytes(self) -> bytes:
        raise ValueError(f"{self.__name__} cannot be saved, because it uses a list or a dict, or returns a parameter")

    def export_c(self, folder: FilePath) -> tuple[Path, Path]:
        raise ValueError(f"{self.__name__} has no C form, because it uses a list or a dict, or returns a parameter")


def _copy_back(container: Any, original: Any, written: bool) -> None:
    if written and container is not original:
        original.clear()
        (original.extend if isinstance(original, list) else original.update)(container.to_python())
