"""Runs the host's part of a kernel: its checks, temporaries and launches, as `generate` wrote them down."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from math import prod
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from kscript.errors import DeviceError, Span
from kscript.ir.dtypes import DTYPES, INT64
from kscript.ir.evaluate import evaluate
from kscript.ir.launches import AXIS_LIMITS, BLOCK_AXES
from kscript.ir.nodes import Var
from kscript.ir.scalars import convert
from kscript.runtime.arguments import Array
from kscript.runtime.device import Recording
from kscript.runtime.faults import fault_error
from kscript.runtime.interface import Binary
from kscript.target import Target
from kscript_cuda.device import MAP_BYTES, MAP_PADDING, Extents, Gpu, Matrix
from kscript_cuda.formulas import decode, variable
from kscript_llvm.abi import FAULT_VALUES, Status

_MOST_KEPT_STEPS = 4096
_RECORD_BYTES = 8 * (1 + FAULT_VALUES)
_RECORD = -1  # the slot of the fault record


class _Stop(Exception):
    def __init__(self, status: int, values: Sequence[int]) -> None:
        self.status, self.values = status, values


class _Allocate(NamedTuple):
    slot: int
    name: str
    size: int


class _Launch(NamedTuple):
    """Its parameters are the tensor maps of `matrices`, the addresses in `slots`, and then `scalars`.

    `places` says where each address and scalar is among them, without the maps.
    """

    name: str
    grid: Extents
    block: Extents
    shared_bytes: int
    packer: struct.Struct
    slots: tuple[int, ...]
    scalars: bytes
    places: dict[int, int]
    can_fail: bool
    matrices: tuple[tuple[int, Matrix], ...]

    @property
    def needs_only_addresses(self) -> bool:
        return len(self.slots) > 1 and not self.matrices


class Plan:
    """A `Binary` from `generate`, loaded on a device."""

    def __init__(self, name: str, binary: Binary, target: Target, gpu: Gpu) -> None:
        self.name = name
        self.gpu = gpu
        self.details = details = binary.details
        lines = {(file, span[1]): Span(*span) for file, *span in details["lines"]}
        self.launchers = gpu.load(binary.code, target, details["entries"], lines)

    def prepare(self, arrays: Sequence[Array], describe_call: str) -> "Run | None":
        """Check a call's sizes and scalars. None says that this code does not serve them."""
        values: dict[Var, Any] = {}
        for slots, array in zip(self.details["arguments"], arrays, strict=True):
            if isinstance(slots, int):
                values[variable(slots)] = array.item()
            else:
                values.update(zip(map(variable, slots[1:]), (*array.shape, *array.strides), strict=True))
        try:
            list(self.steps(self.details["checks"], values))
        except _Stop as stop:
            if stop.status == Status.DECLINED:
                return None
            raise self.error(stop, describe_call) from None
        return Run(self, values, describe_call)

    def error(self, stop: _Stop, describe_call: str) -> Exception:
        fault = self.details["faults"][stop.status - Status.FIRST_FAULT]
        return fault_error(self.name, fault, stop.values, describe_call)

    def steps(self, body: Iterable[Any], values: dict[Var, Any]) -> Iterator[_Allocate | _Launch]:
        def value(formula: Any) -> Any:
            return evaluate(decode(formula), values)

        for step in body:
            match step:
                case "let", slot, formula:
                    values[variable(slot)] = value(formula)
                case "check", condition, status, shown:
                    if not value(condition):
                        raise _Stop(status, list(map(value, shown)))
                case "allocate", slot, name, size, item_bytes, inner:
                    yield _Allocate(slot, name, max(value(size) * item_bytes, 1))
                    yield from self.steps(inner, values)
                case "if", condition, then, otherwise:
                    yield from self.steps(then if value(condition) else otherwise, values)
                case "for", slot, start, stop, inner:
                    for values[variable(slot)] in range(value(start), value(stop)):
                        yield from self.steps(inner, values)
                case "launch", name, grid, block, maps, buffers, scalars, can_fail:
                    extents = self._grid(*(prod(max(value(extent), 0) for extent in axis) for axis in grid))
                    if min(extents) > 0:
                        slots, shared_bytes = (_RECORD, *buffers), self.details["entries"][name]
                        packed = [_packed(values[variable(slot)], dtype) for slot, dtype in scalars]
                        starts = accumulate([8] * len(slots) + list(map(len, packed)), initial=0)
                        places = dict(zip([*slots, *(slot for slot, _ in scalars)], starts, strict=False))
                        matrices = [
                            (at, Matrix(item, tuple(map(value, shape)), tuple(box))) for at, item, shape, box in maps
                        ]
                        packing = struct.Struct(f"<{len(slots)}Q"), slots, b"".join(packed), places
                        yield _Launch(name, extents, tuple(block), shared_bytes, *packing, can_fail, tuple(matrices))

    def _grid(self, x: int, y: int, z: int) -> Extents:
        for axis, extent in zip(BLOCK_AXES, (x, y, z), strict=True):
            if extent > AXIS_LIMITS[axis] and min(x, y, z) > 0:
                problem = f"at these sizes {self.name} needs {extent:,} values of {axis}"
                hint = "Fuse the loops over blocks and bind them to blockIdx.x, or give each block more work."
                raise DeviceError(f"{problem}, and a GPU has {AXIS_LIMITS[axis]:,}", hint=hint)
        return x, y, z


@functools.lru_cache(256)
def _tensor_map(gpu: Gpu, address: int, matrix: Matrix) -> bytes:
    """The driver cannot describe an empty array, but then nothing is copied from it."""
    if max(matrix.shape) >= 1 << 31:
        raise DeviceError(f"tensor copies cannot read an array of shape {matrix.shape}: an axis is too long")
    return gpu.tensor_map(address, matrix) if min(matrix.shape) > 0 else bytes(MAP_BYTES)


def _packed(value: Any, dtype: str) -> bytes:
    is_plain = DTYPES[dtype] is INT64 and INT64.lowest <= value <= INT64.highest
    return struct.pack("<q", value) if is_plain else bytes(np.asarray(convert(value, DTYPES[dtype])).tobytes())


class Run:
    """A plan at the sizes and scalars of one call, which serves any later call that has the same.

    Unless it `allocates`, it touches no memory but that of the arguments.
    """

    def __init__(self, plan: Plan, values: dict[Var, Any], describe_call: str) -> None:
        details = plan.details
        self.result_shapes = [tuple(evaluate(decode(n), values) for n in shape) for _, shape in details["results"]]
        self._plan = plan
        self._describe_call = describe_call
        self._slots = [slots if isinstance(slots, int) else slots[0] for slots in details["arguments"]]
        self._slots += [slot for slot, _ in details["results"]]
        self._values = values
        try:
            steps = list(islice(self._fresh_steps(), _MOST_KEPT_STEPS))
        except _Stop as stop:
            raise plan.error(stop, describe_call) from None
        self._steps = steps if len(steps) < _MOST_KEPT_STEPS else None
        safe = [step for step in steps if isinstance(step, _Launch) and not step.can_fail]
        self.allocates = bool(self.result_shapes) or not len(safe) == len(steps) < _MOST_KEPT_STEPS
        is_plain = len(safe) == len(steps) < _MOST_KEPT_STEPS and all(step.needs_only_addresses for step in safe)
        self._shortcut = list(map(self._direct, safe)) if is_plain else None
        self._only_launch = safe[0] if is_plain and len(safe) == 1 and not self.result_shapes else None

    def _direct(self, step: _Launch) -> tuple[Any, ...]:
        """Any address serves as that of a fault record which is never used."""
        pick = itemgetter(0, *map(self._slots.index, step.slots[1:]))
        launcher = self._plan.launchers[step.name]
        return launcher, step.grid, step.block, step.packer.pack, pick, step.scalars, step.shared_bytes

    def recording(self) -> Recording | None:
        """For native code to repeat, if that is possible."""
        if (step := self._only_launch) is None:
            return None
        parameters = bytearray(step.packer.size) + step.scalars
        launcher, read = self._plan.launchers[step.name], self._plan.details["read_by_host"]
        return Recording(
            self._plan.gpu.on_default_stream(launcher),
            (step.grid, step.block, parameters, step.shared_bytes, None),
            parameters,
            {position: step.places[slot] for position, slot in enumerate(self._slots) if slot in step.places},
            [position for position, slot in enumerate(self._slots) if slot in read],
        )

    def _fresh_steps(self) -> Iterator[_Allocate | _Launch]:
        return self._plan.steps(self._plan.details["body"], self._values.copy())

    def __call__(self, addresses: Sequence[int], stream: object) -> list[object]:
        """`addresses` are those of the parameters, then of the results. Gives what must live until the call ends."""
        if self._shortcut is not None:
            for launch, grid, block, pack, pick, scalars, shared_bytes in self._shortcut:
                launch(grid, block, pack(*pick(addresses)) + scalars, shared_bytes, stream)
            return []
        places = dict(zip(self._slots, addresses, strict=True))
        places[_RECORD] = 0
        owners: dict[int, tuple[int, object]] = {}
        try:
            for step in self._fresh_steps() if self._steps is None else self._steps:
                if isinstance(step, _Allocate):
                    self._allocate(step, places, owners)
                    continue
                name, grid, block, shared_bytes, packer, slots, scalars, _, can_fail, matrices = step
                if can_fail and _RECORD not in owners:
                    self._allocate(_Allocate(_RECORD, "the fault record", _RECORD_BYTES), places, owners)
                    self._plan.gpu.upload(places[_RECORD], np.zeros(_RECORD_BYTES, np.uint8))
                parameters = packer.pack(*[places[slot] for slot in slots]) + scalars
                if matrices:
                    maps = [_tensor_map(self._plan.gpu, places[slot], matrix) for slot, matrix in matrices]
                    parameters = b"".join([bytes(MAP_PADDING), *maps, parameters])
                try:
                    self._plan.launchers[name](grid, block, parameters, shared_bytes, stream)
                finally:  # What a simulator finds after a thread has failed is only a consequence.
                    if can_fail:
                        self._raise_fault(places[_RECORD])
        except _Stop as stop:
            raise self._plan.error(stop, self._describe_call) from None
        return list(owners.values())

    def _allocate(self, step: _Allocate, places: dict[int, int], owners: dict[int, tuple[int, object]]) -> None:
        gpu = self._plan.gpu
        if step.slot in owners:
            if step.size <= owners[step.slot][0]:
                return
            gpu.synchronize()
        places[step.slot], owner = gpu.allocate(step.size)
        owners[step.slot] = step.size, owner
        gpu.label(places[step.slot], step.name)

    def _raise_fault(self, address: int) -> None:
        record = np.empty(_RECORD_BYTES, np.uint8)
        self._plan.gpu.download(record, address)
        status, *values = record.view(np.int64).tolist()
        if status and not 0 <= status - Status.FIRST_FAULT < len(self._plan.details["faults"]):
            raise DeviceError(f"{self._plan.name} has overwritten the record of its faults")
        if status:
            raise _Stop(status, values)
