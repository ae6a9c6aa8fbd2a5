"""What running a plan needs from a GPU, real or simulated."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from math import prod
from typing import NamedTuple, TypeAlias

from kscript.errors import DeviceError, Span
from kscript.runtime.device import Device, NativeContext
from kscript.target import Target

MAP_BYTES = 128
# A tensor map must be at a multiple of 128, and Hopper's parameters start at 0x210. If the map itself asked for that
# alignment, ptxas would put a gap before it that a packed buffer of parameters knows nothing of.
MAP_PADDING = 112

Extents: TypeAlias = tuple[int, int, int]
Launcher: TypeAlias = Callable[[Extents, Extents, bytes, int, object], None]
"""Takes the grid, the block, the packed parameters, the bytes of shared memory and what `begin` gave."""


class Matrix(NamedTuple):
    """A dense array that tensor copies read in boxes, whose rows are 128 bytes long and get swizzled."""

    item_bytes: int
    shape: tuple[int, ...]
    box: tuple[int, ...]

    @property
    def byte_strides(self) -> list[int]:
        return [prod(self.shape[axis + 1 :]) * self.item_bytes for axis in range(len(self.shape))]


class Gpu(Device):
    failure: type[Exception] = DeviceError  # what `begin`, `end` and a launcher may raise
    native_context: NativeContext | None = None  # if native code can launch on it

    def explain(self, error: Exception) -> Exception:
        """What to raise for a `failure`."""
        return error

    @abstractmethod
    def load(
        self, ptx: bytes, target: Target, entries: Mapping[str, int], lines: Mapping[tuple[str, int], Span]
    ) -> dict[str, Launcher]:
        """`entries` gives each kernel's bytes of shared memory. The code stays loaded while the result lives."""

    @abstractmethod
    def begin(self, streams: Collection[int], allocates: bool) -> object:
        """Start a call after the work on its arrays' streams, of which 0 is ours, and give the stream to launch on."""

    @abstractmethod
    def end(self, streams: Collection[int], own: object) -> None:
        """Finish the call on `own`, after which its memory may be freed. Later work on `streams` comes after it."""

    def on_default_stream(self, launcher: Launcher) -> Launcher:
        """One that may be quicker, and serves only the stream None."""
        return launcher

    @abstractmethod
    def tensor_map(self, address: int, matrix: Matrix) -> bytes:
        """The `MAP_BYTES` that describe it to a kernel."""

    def label(self, address: int, name: str) -> None:
        """Say what an allocation holds, for the messages of a device that checks accesses."""


def open_device(name: str) -> Gpu:
    if name == "cuda-sim":
        from kscript_cuda.simulated import SimulatedGpu

        return SimulatedGpu()
    from kscript_cuda.hardware import HardwareGpu

    return HardwareGpu()
