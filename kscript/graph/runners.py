"""Runs a `Plan`: on the CPU in one native call, and on a GPU a launch at a time."""

import ctypes
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from kscript.graph.plan import Plan
from kscript.runtime.arrays import DeviceArray, array, empty
from kscript_cpu.sequence import Sequence as NativeSequence


def _naming_the_layer(error: Exception, label: str) -> Exception:
    error.add_note(f"This happened in the layer {label}.")
    return error


def _return_freed_memory() -> None:
    """Compiling frees several copies of the weights, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class HostRunner:
    """Each call that is under way has an arena of its own, so that threads may share a model."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._codes = [kernel.dense_code() for kernel in plan.kernels]  # type: ignore[attr-defined]
        self._idle: deque[tuple[NativeSequence, object]] = deque()
        self._outputs = [(spec.shape, spec.numpy) for spec in plan.outputs]
        _return_freed_memory()

    def _workspace(self) -> tuple[NativeSequence, object]:
        plan, arena = self._plan, empty(self._plan.arena_bytes, "uint8")
        calls = [
            (
                self._codes[launch.kernel],
                [(block, at, spec.shape, spec.item_bytes) for block, at, spec in launch.operands],
            )
            for launch in plan.launches
        ]
        fixed = [block.ctypes.data for block in (arena, *plan.constants.values())]
        return NativeSequence(calls, len(plan.inputs) + len(plan.outputs), fixed), arena

    def run(self, inputs: Sequence[Any], seconds: list[float] | None = None) -> list[Any]:
        """With `seconds`, it appends the time of each launch."""
        dense = [x if x.flags.c_contiguous and x.flags.aligned else x.copy() for x in inputs]
        outputs = [np.empty(shape, dtype) for shape, dtype in self._outputs]
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._workspace()
        sequence, arrays, count = workspace[0], (*dense, *outputs), len(self._plan.launches)
        try:
            if seconds is None:
                sequence.run(arrays, 0, count)
            else:
                for step in range(count):
                    start = time.perf_counter()
                    sequence.run(arrays, step, step + 1)
                    seconds.append(time.perf_counter() - start)
        except (AssertionError, IndexError, MemoryError, ValueError) as error:
            raise _naming_the_layer(error, self._plan.launches[sequence.reached].label) from None
        self._idle.append(workspace)
        return outputs


class DeviceRunner:
    """The constants go to the device once. The outputs stay there if any input was there."""

    def __init__(self, plan: Plan, device: str) -> None:
        self._plan, self._device = plan, device
        self._constants = [array(data, device) for data in plan.constants.values()]

    def run(self, inputs: Sequence[Any], seconds: list[float] | None = None) -> list[Any]:
        plan, device = self._plan, self._device
        given = [x.to(device) if isinstance(x, DeviceArray) else array(x, device) for x in inputs]
        outputs = [empty(*spec, device) for spec in plan.outputs]
        arena = empty(plan.arena_bytes, "uint8", device)
        blocks: list[Any] = [*given, *outputs, arena, *self._constants]
        for launch in plan.launches:
            kernel, start = plan.kernels[launch.kernel], time.perf_counter()
            views = (blocks[block].part(offset, *spec) for block, offset, spec in launch.operands)
            parameters = zip(kernel.interface.parameters, views, strict=True)
            try:
                kernel(**{each.name: view.numpy()[()] if each.rank is None else view for each, view in parameters})
            except (AssertionError, IndexError, MemoryError, ValueError) as error:
                raise _naming_the_layer(error, launch.label) from None
            if seconds is not None:
                arena.home.synchronize()
                seconds.append(time.perf_counter() - start)
        return outputs if any(isinstance(x, DeviceArray) for x in inputs) else [output.numpy() for output in outputs]
