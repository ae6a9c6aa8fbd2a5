"""Kernels that take lists and dicts, or make them, and kernels for a GPU that return a parameter.

Python provides the containers and puts the result together. What it calls is a kernel on arrays like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kscript.driver.backends import compiled_class
from kscript.driver.compiled import Compiled, Variants
from kscript.driver.containers import Stored, class_of
from kscript.driver.kernel import Kernel
from kscript.errors import KernelError
from kscript.ir.containers import ContainerType
from kscript.runtime.files import FilePath
from kscript.target import Target


def _on_arrays(kernel: Kernel) -> Kernel:
    function = kernel.function
    params = tuple(replace(param, made=False, keyword_only=False) for param in function.params)
    return Kernel(replace(function, params=params, handed_back=(), returns_tuple=True))


class Handing(Compiled):
    def __init__(self, built: Kernel, target: Target, original: Kernel | None = None) -> None:
        super().__init__(built, target, original)
        function = self.kernel.function
        kinds = [getattr(param.value, "container", None) for param in function.params]
        if any(kinds) and target.kind != "cpu":
            names = ", ".join(param.name for param, kind in zip(function.params, kinds, strict=True) if kind)
            raise KernelError(
                f"{self.__name__} cannot be built for {target.kind!r}: lists and dicts ({names}) work only on the CPU",
                hint="Write into an array of the largest size that you need, and return the count beside it.",
            )
        self.inner = compiled_class(target.kind)(_on_arrays(built), target, _on_arrays(self.kernel))
        self.inner.tuned_as = built
        count = len(self.interface.parameters)
        self._given: dict[int, ContainerType] = {at: kind for at, kind in enumerate(kinds[:count]) if kind}
        self._made = [class_of(kind.kind, kind) for kind in kinds[count:] if kind]
        self._positional = count if not any(each.keyword_only for each in self.interface.parameters) else -1
        self._handed_back, self._returns_tuple = function.handed_back, function.returns_tuple

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = args if len(args) == self._positional and not kwargs else self.interface.bind(args, kwargs)
        made = [kind() for kind in self._made]
        arguments = [*values, *[container.storage.handle for container in made]]
        results = list(self._call_with_containers(arguments) if self._given else self.inner(*arguments) or ())
        for back in self._handed_back:
            value = (*values, *made)[back.param]
            results.insert(back.position, np.array(value) if back.as_array else value)
        return tuple(results) if self._returns_tuple else results[0] if results else None

    def _container(self, at: int, value: object) -> Stored:
        kind = self._given[at]
        if isinstance(value, list if kind.key is None else dict):
            value = class_of(kind.kind, kind)(value)
        if not isinstance(value, Stored) or value.kind != kind.kind or value.type not in (None, kind):
            got = value.type or value.kind if isinstance(value, Stored) else type(value).__name__
            raise TypeError(f"{self.__name__}: {self.interface.parameters[at].name} must be a {kind}, but got a {got}")
        return value

    def _check_distinct(self, arguments: Sequence[object]) -> None:
        for first, second in self.interface.conflicts():
            if first in self._given and arguments[first] is arguments[second]:
                one, other = (self.interface.parameters[at].name for at in (first, second))
                raise ValueError(f"{self.__name__}: {one} and {other} are one container, and {other} is changed")

    def _call_with_containers(self, arguments: list[Any]) -> Any:
        """A plain list or dict is copied in and out."""
        if len(self._given) > 1:
            self._check_distinct(arguments)
        with ExitStack() as held:
            for at in sorted(self._given, key=lambda at: id(arguments[at])):  # one order of locks, so no deadlock
                container = self._container(at, arguments[at])
                held.enter_context(container.storage.lock)
                if container is not arguments[at] and self.interface.parameters[at].written:
                    held.callback(_copy_back, container, arguments[at])
                container.type, arguments[at] = self._given[at], container.storage.handle
            return self.inner(*arguments)

    def _forget_calls(self) -> None:
        """Every call passes through Python."""

    def variants(self) -> list[Compiled]:
        return [self]

    def prepare(self) -> None:
        self.inner.prepare()

    def source(self, kind: str = "llvm") -> str:
        return self.inner.source(kind)

    def adopt(self, variants: Variants) -> None:
        self.inner.adopt(variants)

    def compile_every_size(self) -> Variants:
        return self.inner.compile_every_size()

    def export_c(self, folder: FilePath) -> tuple[Path, Path]:
        if self.interface.needs_python:
            raise ValueError(f"{self.__name__} has no C form, because it uses a list or a dict")
        return self.inner.export_c(folder)


def _copy_back(container: Stored, original: Any) -> None:
    original.clear()
    (original.extend if isinstance(original, list) else original.update)(container.to_python())
