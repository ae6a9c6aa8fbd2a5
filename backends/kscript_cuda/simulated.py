"""The device "cuda-sim"."""

import threading
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext

from kscript.errors import DeviceError, Span
from kscript.runtime.arguments import Array
from kscript.target import Target
from kscript_cuda.device import Extents, Gpu, Launcher, Matrix
from kscript_cuda.simulator.hopper import tensor_map
from kscript_cuda.simulator.memory import GlobalMemory
from kscript_cuda.simulator.parse import parse
from kscript_cuda.simulator.run import Kernel

_MOST_BYTES = 1 << 30  # in one allocation, which the race check shadows many times over
_EXTENSION_DEVICE = 12  # in DLPack: memory that no other library can read


class _Allocation:
    def __init__(self, memory: GlobalMemory, size: int) -> None:
        self._memory = memory
        self.address = memory.allocate(size)

    def __del__(self) -> None:
        if hasattr(self, "address"):
            self._memory.free(self.address)


class SimulatedGpu(Gpu):
    """Everything has happened by the time that a method returns."""

    name = "cuda-sim"
    dlpack_device = (_EXTENSION_DEVICE, 0)

    def __init__(self) -> None:
        self._memory = GlobalMemory()
        self._one_launch = threading.Lock()  # Launches at the same time would look like races to each other.

    def allocate(self, size: int) -> tuple[int, object]:
        if size > _MOST_BYTES:
            hint = f"The simulator takes arrays of up to {_MOST_BYTES >> 30} GiB. Simulate at smaller sizes."
            raise DeviceError(f"cuda-sim is out of memory: it cannot allocate {size:,} bytes", hint=hint)
        allocation = _Allocation(self._memory, size)
        return allocation.address, allocation

    def label(self, address: int, name: str) -> None:
        if region := self._memory.region(address):
            region.name = name

    def upload(self, address: int, source: Array) -> None:
        self._memory.write(address, source)

    def download(self, destination: Array, address: int) -> None:
        destination[:] = self._memory.read(address, len(destination))

    def copy(self, destination: int, source: int, size: int) -> None:
        self._memory.write(destination, self._memory.read(source, size).copy())

    def synchronize(self) -> None:
        pass

    def new_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def load(
        self, ptx: bytes, target: Target, entries: Mapping[str, int], lines: Mapping[tuple[str, int], Span]
    ) -> dict[str, Launcher]:
        def launcher(kernel: Kernel) -> Launcher:
            def launch(grid: Extents, block: Extents, parameters: bytes, shared_bytes: int, stream: object) -> None:
                with self._one_launch:
                    kernel.launch(grid, block, shared_bytes, parameters, self._memory)

            return launch

        found = parse(ptx.decode(errors="replace"))
        if missing := entries.keys() - found.keys():
            raise DeviceError(f"the PTX has no kernel {min(missing)}")
        return {name: launcher(Kernel(found[name], lines)) for name in entries}

    def tensor_map(self, address: int, matrix: Matrix) -> bytes:
        return tensor_map(address, matrix.item_bytes, matrix.shape, matrix.byte_strides, matrix.box)

    def begin(self, streams: Collection[int], allocates: bool) -> object:
        return None

    def end(self, streams: Collection[int], own: object) -> None:
        pass
