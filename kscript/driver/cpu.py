"""Calls on the CPU that the native entry passes on: first calls, unusual arguments and mistakes."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kscript.driver.compiled import Arrangement, Compiled, Variant
from kscript.errors import DeviceError
from kscript.ir.limits import deep_recursion
from kscript.runtime.arguments import Aliases, Array, find_aliases, host_arguments, layout_of
from kscript.runtime.faults import describe_call, too_large
from kscript.runtime.files import FilePath
from kscript.runtime.interface import Binary
from kscript_cpu.callable import native_calls
from kscript_cpu.native import Dispatcher, Loaded
from kscript_cpu.support import entry_compiling_meanwhile, introduce

if TYPE_CHECKING:
    from kscript.ir.nodes import Buffer, Function

# Calls with this few elements share one variant that takes any strides, rather than compile one for each layout.
_FEW_ELEMENTS = 512
_SHORT_CALL = 64  # and they must be this many times smaller than a long call


def _elements(arrays: Sequence[Array]) -> int:
    return min(sum(array.size for array in arrays if array.ndim), sys.maxsize)


@native_calls
class CpuCompiled(Compiled):
    _dispatcher: Dispatcher | None = None

    def _generate(self, scheduled: Function, may_alias: frozenset[Buffer]) -> Binary:
        from kscript.lower.pipeline import lower
        from kscript_cpu.generate import generate

        if any(buffer.strides for buffer in scheduled.arguments):
            from kscript.driver.staging import with_staged_inputs

            scheduled = with_staged_inputs(scheduled, self.target)
        return generate(lower(scheduled, self.target, may_alias), self.target)

    def _source(self, scheduled: Function, kind: str) -> str:
        from kscript.ir.printer import program
        from kscript.lower.pipeline import lower
        from kscript_cpu.generate import source

        lowered = lower(scheduled, self.target)
        return program(lowered) if kind == "lowered" else source(lowered, self.target, kind)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self.interface.bind(args, kwargs)
        if tracer := next((type(value) for value in values if hasattr(type(value), "__kscript_trace__")), None):
            return tracer.__kscript_trace__(self.built, args, kwargs)
        arrays = host_arguments(self.interface, values)
        for parameter, value, array in zip(self.interface.parameters, values, arrays, strict=True):
            if parameter.rank is not None and value is not array:
                introduce(value, array)
        aliases = find_aliases(self.interface, arrays)
        if all(array.flags.aligned for array in arrays):
            return self._run(arrays, aliases, values)
        copies = [array if array.flags.aligned else array.copy() for array in arrays]
        for source, destination in aliases:
            copies[source] = copies[destination]
        outcome = self._run(copies, aliases, values)
        for parameter, array, copy in zip(self.interface.parameters, arrays, copies, strict=True):
            if parameter.written and copy is not array:
                array[...] = copy
        return outcome

    def _forget_calls(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.forget_routes()

    @property
    def _few_elements(self) -> int:
        return min(_FEW_ELEMENTS, self.interface.large // _SHORT_CALL)

    def arrangement_of(self, arrays: Sequence[Array], aliases: Aliases) -> Arrangement:
        layouts = tuple(map(layout_of, arrays))
        if any(layouts) and _elements(arrays) <= self._few_elements:
            layouts = tuple((None,) * array.ndim or None for array in arrays)
        return Arrangement(layouts, aliases)

    def _run(self, arrays: Sequence[Array], aliases: Aliases, values: Sequence[object]) -> Any:
        layouts, elements = tuple(map(layout_of, arrays)), _elements(arrays)
        arrangement = self.arrangement_of(arrays, aliases)
        most_elements = sys.maxsize if arrangement.layouts == layouts else self._few_elements
        for variant in self._candidates(arrangement, arrays):
            if variant is None:
                inputs = {source for source, _ in aliases}
                apart = [array.copy() if at in inputs else array for at, array in enumerate(arrays)]
                return self._run(apart, (), values)
            dispatcher = self._load(variant)
            dispatcher.route(variant.loaded.record, layouts, aliases, most_elements)
            outcome = dispatcher.run(variant.loaded, arrays, elements, values)
            if outcome is not NotImplemented:
                return outcome
        raise too_large(self.interface, describe_call(self.interface, arrays))

    def _candidates(self, arrangement: Arrangement, arrays: Sequence[Array]) -> Iterator[Variant | None]:
        """A variant declines what it does not serve, so trying the known ones first keeps the compiler unimported."""
        yield from self.known_variants(arrangement)
        with entry_compiling_meanwhile():
            variant = self.variant_for(arrangement, arrays)
        yield variant

    def export_c(self, folder: FilePath) -> tuple[Path, Path]:
        from kscript.driver.export import export_c

        return export_c(self, folder)

    def dense_code(self) -> Loaded:
        """For native callers of a kernel whose shapes are constants, which has one variant for dense arrays."""
        self.prepare()
        variant = self.known_variants(self.dense)[0]
        self._load(variant)
        loaded: Loaded = variant.loaded
        return loaded

    def _load(self, variant: Variant) -> Dispatcher:
        if variant.loaded is None:
            if not self.target.runs_here:
                raise DeviceError(
                    f"{self.__name__} is built for another machine ({self.target.triple}, {self.target.cpu})",
                    hint="Ship it with .save(path) or .export_c(folder).",
                )
            with deep_recursion():
                self._dispatcher = self._dispatcher or Dispatcher(self.interface)
                self._dispatcher.attach(self)
                variant.loaded = variant.loaded or Loaded(self.interface, variant.binary)
        assert self._dispatcher is not None
        return self._dispatcher
