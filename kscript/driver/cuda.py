"""Calls on a GPU or on its simulator. A call like an earlier one skips straight to that one's launches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kscript.driver.compiled import Arrangement, Compiled, Variant
from kscript.ir.launches import WIDEST_ACCESS
from kscript.ir.limits import deep_recursion
from kscript.runtime import arrays as device_arrays
from kscript.runtime import dlpack
from kscript.runtime.arguments import Aliases, Array, Layout, find_aliases, layout_of
from kscript.runtime.arrays import DeviceArray
from kscript.runtime.device import device_named
from kscript.runtime.faults import describe_call, too_large
from kscript.runtime.interface import Binary
from kscript_cpu.callable import native_calls
from kscript_cpu.native import Dispatcher
from kscript_cpu.replay import Replays
from kscript_cpu.support import introduce
from kscript_cuda import foreign
from kscript_cuda.arguments import Argument, argument, summarize
from kscript_cuda.device import Gpu
from kscript_cuda.plan import Plan, Run

if TYPE_CHECKING:
    from kscript.ir.nodes import Buffer, Function

_MOST_KNOWN_CALLS = 256


class _KnownCall(NamedTuple):
    """Each of `gaps` holds two positions, and the range that the distance of their addresses must stay out of."""

    run: Run
    aliases: Aliases
    gaps: tuple[tuple[int, int, int, int], ...]


@native_calls
class CudaCompiled(Compiled):
    _has_run = False  # What quickens later calls waits for the second, since it takes time to set up.

    def _generate(self, scheduled: Function, may_alias: frozenset[Buffer]) -> Binary:
        from kscript.lower.gpu.pipeline import lower
        from kscript_cuda.generate import generate

        return generate(lower(scheduled, self.target, may_alias), self.target)

    def generate(self, scheduled: Function, aliases: Aliases) -> Binary | None:
        from kscript.ir.tensor_cores import has_attention

        # Its threads do not keep the order of the loops, which is all that the proof for working in place sees.
        return None if aliases and has_attention(scheduled.body) else super().generate(scheduled, aliases)

    def _source(self, scheduled: Function, kind: str) -> str:
        from kscript.ir.printer import program
        from kscript.lower.gpu.pipeline import lower
        from kscript_cuda.generate import source

        lowered = lower(scheduled, self.target)
        return program(lowered) if kind == "lowered" else source(lowered, self.target, kind)

    @functools.cached_property
    def _gpu(self) -> Gpu:
        gpu = device_named(self.target.kind)
        assert isinstance(gpu, Gpu)
        return gpu

    @functools.cached_property
    def _known_calls(self) -> dict[Hashable, _KnownCall]:
        return {}

    @functools.cached_property
    def _replays(self) -> dict[Arrangement, Replays]:
        return {}

    @functools.cached_property
    def _dispatcher(self) -> Dispatcher:
        """No call counts as large, because a launch must hold the GIL while it uses its parameters."""
        return Dispatcher(self.interface._replace(large=sys.maxsize), dlpack.CUDA)

    def _forget_calls(self) -> None:
        self._known_calls.clear()
        for replays in self._replays.copy().values():
            replays.forget()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or (outcome := self.repeat(args)) is NotImplemented:
            values = self.interface.bind(args, kwargs)
            if (outcome := self.repeat(values)) is NotImplemented:
                return self._call_afresh(values, summarize(values, self._gpu)[0])
        return outcome

    def repeat(self, values: Sequence[Any]) -> Any:
        """Make a call if it is like an earlier one with arrays on the device, and otherwise give `NotImplemented`."""
        if not self._known_calls:  # There may be no GPU to open.
            return NotImplemented
        key, addresses, streams = summarize(values, self._gpu)
        if (known := self._known_calls.get(key)) is None:
            return NotImplemented
        run, aliases, gaps = known
        for first, second, low, high in gaps:
            if low < addresses[first] - addresses[second] < high:
                return NotImplemented
        for first, second in aliases:
            if addresses[first] != addresses[second]:
                return NotImplemented
        return self._launch(run, addresses, streams, True)

    def _call_afresh(self, values: Sequence[Any], key: Hashable) -> Any:
        interface, gpu = self.interface, self._gpu
        given = [argument(interface.name, *pair, gpu) for pair in zip(interface.parameters, values, strict=True)]
        aliases = find_aliases(interface, [each.array for each in given])
        moved = list(given)
        inputs = dict(aliases)
        for position, each in enumerate(given):
            if each.is_on_host and position not in inputs:
                moved[position] = Argument.of(device_arrays.array(each.array, gpu.name))
        for source, destination in aliases:
            moved[source] = moved[destination]
        streams = {max(each.stream, 0) for each in moved if each.address}
        run, waits = self._prepare(moved, aliases), any(each.stream == foreign.UNKNOWN_STREAM for each in given)
        can_repeat = run is not None and not waits and not any(each.is_on_host for each in given)
        if run is None:
            streams.add(0)
            for source in inputs:
                moved[source] = self._copy(moved[source], streams)
            run = self._prepare(moved, ())
            assert run is not None
        for parameter, each in zip(interface.parameters, moved, strict=True):
            gpu.label(each.address, parameter.name)
        on_device = any(each.address for each in given)
        outcome = self._launch(run, [each.address for each in moved], streams, on_device)
        for parameter, each, copy in zip(interface.parameters, given, moved, strict=True):
            if parameter.written and each.is_on_host:
                device_arrays.copy(each.array, copy.owner)
        if waits:
            gpu.synchronize()
        if can_repeat and on_device and self._has_run:
            self._record(run, given, aliases)
            if key is not None:
                self._remember(key, run, given, aliases)
        self._has_run = True
        return outcome

    def _record(self, run: Run, given: Sequence[Argument], aliases: Aliases) -> None:
        """Let the native entry make such calls."""
        if (context := self._gpu.native_context) and (recording := run.recording()):
            arrays = [each.array for each in given]
            arrangement = Arrangement(tuple(map(layout_of, arrays)), aliases)
            with deep_recursion():
                for each in given:
                    if each.address:
                        introduce(each.owner, each.array)
                replays = self._replays.setdefault(arrangement, Replays(context))
                replays.add(recording, arrays, [each.address for each in given])
                self._dispatcher.route(replays.code, *arrangement, sys.maxsize)
                self._dispatcher.attach(self)

    def _remember(self, key: Hashable, run: Run, given: Sequence[Argument], aliases: Aliases) -> None:
        reach = [np.subtract(np.lib.array_utils.byte_bounds(each.array), each.address).tolist() for each in given]
        pairs = (pair for pair in self.interface.conflicts() if pair not in aliases)
        gaps = tuple((a, b, reach[b][0] - reach[a][1], reach[b][1] - reach[a][0]) for a, b in pairs)
        if len(self._known_calls) >= _MOST_KNOWN_CALLS:
            self._known_calls.clear()
        self._known_calls[key] = _KnownCall(run, aliases, gaps)

    def _prepare(self, given: Sequence[Argument], aliases: Aliases) -> Run | None:
        """None asks for copies of the aliased inputs."""
        arrays = [each.array for each in given]
        described = describe_call(self.interface, arrays)
        for variant in self._candidates(Arrangement(tuple(map(_layout, given)), aliases), arrays):
            if variant is None:
                return None
            variant.loaded = variant.loaded or Plan(self.__name__, variant.binary, self.target, self._gpu)
            run: Run | None = variant.loaded.prepare(arrays, described)
            if run is not None:
                return run
        raise too_large(self.interface, described)

    def _candidates(self, arrangement: Arrangement, arrays: Sequence[Array]) -> Iterator[Variant | None]:
        yield from self.known_variants(arrangement)
        yield self.variant_for(arrangement, arrays)

    def _copy(self, original: Argument, streams: set[int]) -> Argument:
        """With the same strides."""
        low, high = np.lib.array_utils.byte_bounds(original.array)
        own = self._gpu.begin(streams, allocates=True)
        try:
            address, owner = self._gpu.allocate(high - low)
            self._gpu.copy(address, low, high - low)
        finally:
            self._gpu.end((), own)
        return original.moved_to(address + original.address - low, owner)

    def _launch(self, run: Run, addresses: list[int], streams: set[int], results_stay: bool) -> Any:
        gpu, outputs = self._gpu, self.interface.outputs
        results = outputs and [
            DeviceArray(gpu, shape, output.dtype) for output, shape in zip(outputs, run.result_shapes, strict=True)
        ]
        try:
            stream = gpu.begin(streams, run.allocates)
            try:
                temporaries = run(
                    addresses + [each.memory.address for each in results] if results else addresses, stream
                )
            finally:
                gpu.end(streams, stream)
        except gpu.failure as error:
            raise gpu.explain(error) from None
        del temporaries
        if not results:
            return None
        found: list[Any] = []
        for output, result in zip(outputs, results, strict=True):
            if output.rank is None:
                found.append(result.numpy().item() if output.weak else result.numpy()[()])
            else:
                found.append(result if results_stay else result.numpy())
        return tuple(found) if self.interface.returns_tuple else found[0]


def _layout(given: Argument) -> Layout:
    """Code for dense arrays takes them to be aligned, so one that is not gets the code for any stride between rows."""
    layout = layout_of(given.array)
    if layout is None and given.address % WIDEST_ACCESS and given.array.size:
        return tuple(1 if axis == given.array.ndim - 1 else None for axis in range(given.array.ndim))
    return layout
