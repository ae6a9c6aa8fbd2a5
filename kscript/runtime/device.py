"""What arrays and queues need from a device."""

import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any, NamedTuple

from kscript.runtime import dlpack
from kscript.runtime.arguments import Array

# The module whose `open_device(name)` gives each device but "cpu", which needs none.
_MODULES = dict.fromkeys(("cuda", "cuda-sim"), "kscript_cuda.device")


class NativeContext(NamedTuple):
    """Native code launches between the C calls `push(handle)` and `pop(&handle)`, on the default stream.

    It may do so only while the list whose `id` is `streams_in_use` is empty.
    """

    handle: int
    push: int
    pop: int
    streams_in_use: int


class Recording(NamedTuple):
    """A call that is the one launch `function(*arguments)`, among which are the packed `parameters`.

    It serves any call with the same shapes and `fixed_scalars`, once each argument is written at its one of `places`.
    """

    function: Callable[..., object]
    arguments: tuple[object, ...]
    parameters: bytearray
    places: Mapping[int, int]
    fixed_scalars: Collection[int]


class Device(ABC):
    """Memory apart from the host's. Each method works on the calling thread's current stream."""

    name: str
    dlpack_device: tuple[int, int]

    @abstractmethod
    def allocate(self, size: int) -> tuple[int, object]:
        """The address of `size` bytes, at least one, and an object that frees them when it goes."""

    @abstractmethod
    def upload(self, address: int, source: Array) -> None:
        """`source` is a flat array of bytes, which may change once this returns."""

    @abstractmethod
    def download(self, destination: Array, address: int) -> None:
        """`destination` is a flat array of bytes, which is filled when this returns."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for the work that has been started."""

    @abstractmethod
    def new_stream(self) -> AbstractContextManager[object]:
        """A stream that is current inside each `with`, on whichever thread. Leaving the `with` waits for its work."""


@functools.cache
def device_named(name: str) -> Device | None:
    """None stands for the host."""
    if name == "cpu":
        return None
    if name not in _MODULES:
        raise ValueError(f"unknown device {name!r}; the devices are: {', '.join(map(repr, ['cpu', *_MODULES]))}")
    device: Device = importlib.import_module(_MODULES[name]).open_device(name)
    return device


def is_on_gpu(value: Any) -> bool:
    """Whether this is another library's array in a GPU's memory."""
    if not hasattr(type(value), "__dlpack_device__"):
        return hasattr(value, "__cuda_array_interface__")
    with suppress(ValueError):  # A tensor with no memory, which the argument checks refuse.
        return value.__dlpack_device__()[0] in (dlpack.CUDA, dlpack.CUDA_MANAGED)
    return False


def device_of(values: Iterable[Any]) -> str:
    """The name of the device of the first array that is not on the host."""
    for value in values:
        if isinstance(home := getattr(value, "home", None), Device):
            return home.name
        if is_on_gpu(value):
            return "cuda"
    return "cpu"
