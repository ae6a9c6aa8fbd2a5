"""Kernels that take lists and dicts, or make them, and kernels for a GPU that return a parameter.

Python provides the containers and puts the result together. What it calls is a kernel on arrays like any other.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kscript.driver.backends import compiled_class
from kscript.driver.choosing import Choosing
from kscript.driver.compiled import Compiled, Variants
from kscript.driver.containers import Stored, class_of
from kscript.driver.kernel import Kernel
from kscript.errors import KernelError
from kscript.runtime.files import FilePath
from kscript.target import Target
from kscript_cpu.callable import native_calls


def _on_arrays(kernel: Kernel) -> Kernel:
    function = kernel.function
    params = tuple(replace(param, made=False, keyword_only=False) for param in function.params)
    return Kernel(replace(function, params=params, handed_back=(), returns_tuple=True))


@native_calls
class Handing(Choosing, Compiled):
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
        self._given = {at: class_of(kind.kind, kind) for at, kind in enumerate(kinds[:count]) if kind}
        self._made = [class_of(kind.kind, kind) for kind in kinds[count:] if kind]
        self._conflicts = [pair for pair in self.interface.conflicts() if set(pair) <= self._given.keys()]
        self._handed_back, self._returns_tuple = function.handed_back, function.returns_tuple

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """A plain list or dict is copied in and out."""
        values = self.interface.bind(args, kwargs)
        self._check_distinct(values)
        stored = [self._container(at, value) if at in self._given else value for at, value in enumerate(values)]
        if self.target.kind == "cpu" and len(args) == len(values):
            self._remember(args, kwargs, self._run)
        try:
            return self._run(*stored, originals=values)
        finally:
            for at in self._given:
                if stored[at] is not values[at] and self.interface.parameters[at].written:
                    _copy_back(stored[at], values[at])

    def _container(self, at: int, value: object) -> Stored:
        wanted = self._given[at]
        if isinstance(value, list if wanted.kind == "List" else dict):
            value = wanted(value)
        if not isinstance(value, Stored) or value.kind != wanted.kind or value.type not in (None, wanted.declared):
            got = value.type or value.kind if isinstance(value, Stored) else type(value).__name__
            name = self.interface.parameters[at].name
            raise TypeError(f"{self.__name__}: {name} must be a {wanted.declared}, but got a {got}")
        value.type = wanted.declared
        return value

    def _check_distinct(self, values: Sequence[object]) -> None:
        for first, second in self._conflicts:
            if values[first] is values[second]:
                one, other = (self.interface.parameters[at].name for at in (first, second))
                raise ValueError(f"{self.__name__}: {one} and {other} are one container, and {other} is changed")

    def _run(self, *values: Any, originals: Sequence[object] = ()) -> Any:
        """Most calls come straight here, with containers of the right types, so every step counts."""
        arguments, owners, locks = [*values], [*(originals or values)], []
        for at in self._given:
            storage = values[at].storage
            arguments[at] = storage.handle
            locks.append(storage.lock)
        for kind in self._made:
            owners.append(container := kind())
            arguments.append(container.storage.handle)
        if len(locks) > 1:
            self._check_distinct(values)
            locks.sort(key=id)  # one order of locks, so no deadlock
        results = [*((self._holding(locks, arguments) if locks else self.inner(*arguments)) or ())]
        for back in self._handed_back:
            results.insert(back.position, owners[back.param].to_array() if back.as_array else owners[back.param])
        return tuple(results) if self._returns_tuple else results[0] if results else None

    def _holding(self, locks: list[Any], arguments: Sequence[object]) -> Any:
        with locks.pop():
            return self._holding(locks, arguments) if locks else self.inner(*arguments)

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
