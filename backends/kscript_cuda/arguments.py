"""The values of a call to a GPU kernel: checked in full, or summed up to recognise a call like an earlier one."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from kscript.ir.launches import WIDEST_ACCESS
from kscript.ir.scalars import as_dtype
from kscript.runtime import dlpack
from kscript.runtime.arguments import Array, check_array, host_array, scalar
from kscript.runtime.arrays import DeviceArray
from kscript.runtime.device import is_on_gpu
from kscript.runtime.interface import Parameter
from kscript_cuda import foreign
from kscript_cuda.device import Gpu


class Argument(NamedTuple):
    """With an `address`, `array` only describes the device's memory, and its cells must not be touched."""

    array: Array
    address: int = 0
    stream: int = 0
    owner: Any = None
    is_on_host: bool = False

    @staticmethod
    def of(array: DeviceArray) -> "Argument":
        return Argument(array.memory.view(), array.memory.address, owner=array)

    def moved_to(self, address: int, owner: object) -> "Argument":
        memory = dlpack.Borrowed(address, as_dtype(self.array.dtype), self.array.shape, self.array.strides, True, owner)
        return Argument(memory.view(), address, owner=owner)


def _array(name: str, parameter: Parameter, value: Any, gpu: Gpu) -> Argument:
    subject = f"{name}: {parameter.name}"
    if isinstance(value, DeviceArray):
        if value.home is not gpu:
            raise TypeError(f'{subject} is on {value.device}, but must be on {gpu.name}: pass its .to("{gpu.name}")')
        return Argument.of(value)
    if not is_on_gpu(value):
        return Argument(host_array(name, parameter, value), is_on_host=True)
    try:
        if gpu.name != "cuda":
            raise BufferError(f"it is on a GPU, and this kernel is built for {gpu.name}")
        memory, stream = foreign.borrow(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{subject} must be a {parameter.dtype} array that can be shared, but: {error}") from error
    view = memory.view()
    if not view.flags.aligned:
        raise ValueError(f"{subject} is not aligned to its elements, which a GPU needs")
    return Argument(view, memory.address or WIDEST_ACCESS, stream, value)


def argument(name: str, parameter: Parameter, value: Any, gpu: Gpu) -> Argument:
    if parameter.rank is None:
        return Argument(scalar(name, parameter, value.numpy() if isinstance(value, DeviceArray) else value))
    found = _array(name, parameter, value, gpu)
    check_array(name, parameter, found.array)
    return found


def summarize(values: Sequence[Any], gpu: Gpu) -> tuple[Hashable, list[int], set[int]]:
    """All that the checks and the plan depend on but addresses, then the addresses, and the arrays' streams.

    The first is None where a value needs a closer look on every call.
    """
    key: list[object] = []
    addresses, streams, torch_stream = [], set(), None
    for value in values:
        kind, address = type(value), 0
        if kind is DeviceArray and value.home is gpu:
            memory = value.memory
            address = memory.address
            key += memory.dtype, memory.shape, address % WIDEST_ACCESS
            streams.add(0)
        elif kind is int or kind is bool:
            key += kind, value
        elif kind is float:
            key.append(value.hex())
        elif isinstance(value, np.generic):
            key += kind, value.tobytes()
        elif (torch := sys.modules.get("torch")) and kind is torch.Tensor and value.is_cuda and not value.is_neg():
            address = value.data_ptr()
            key += value.dtype, value.shape, value.stride(), value.get_device(), value.requires_grad
            key.append(address % WIDEST_ACCESS)
            if torch_stream is None:
                streams.add(torch_stream := foreign.torch_stream(value) or 0)
        elif gpu.name == "cuda" and (found := foreign.summary(value)):
            address = found.address
            key += kind, found.layout, address % WIDEST_ACCESS
            streams.add(found.stream)
        else:
            return None, [], set()
        addresses.append(address)
    return tuple(key), addresses, streams
