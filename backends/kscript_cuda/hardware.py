"""The device "cuda": the first GPU, in the primary context that torch and CuPy use too.

Work goes to the legacy default stream, except in a queue's tasks. pycuda takes no foreign stream, so the few calls
that need one go to the driver through ctypes.
"""

import ctypes
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from kscript.errors import DeviceError, Span
from kscript.runtime import dlpack
from kscript.runtime.arguments import Array
from kscript.target import Target
from kscript_cuda.device import MAP_BYTES, Gpu, Launcher, Matrix

_USUAL_SHARED_BYTES = 48 << 10  # A kernel has to ask for more.
_NO_TIMING = 2
_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128, _FETCH_128, _FILL_WITH_ZEROS = 1, 0, 3, 2, 0
_SIMULATE = 'Without a GPU, the target "cuda-sim" runs the same code on the CPU.'


def _open_driver() -> tuple[Any, ctypes.CDLL]:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        hint = f"Install NVIDIA's driver (in a container, pass --gpus all). {_SIMULATE}"
        raise DeviceError("there is no CUDA driver: libcuda.so.1 was not found", hint=hint) from None
    try:
        from pycuda import driver
    except ImportError as error:
        hint = f"Install it with `pip install pycuda`, or with the extra `cuda`. {_SIMULATE}"
        raise DeviceError(f"launching on a GPU needs pycuda: {error}", hint=hint) from None
    try:
        driver.init()
        driver.Device(0)
    except driver.Error as error:
        hint = f"Check nvidia-smi and CUDA_VISIBLE_DEVICES. {_SIMULATE}"
        raise DeviceError(f"there is no CUDA device to use: {error}", hint=hint) from None
    return driver, library


class _Current(threading.local):
    stream: Any = None


class _Owned(dict[str, Any]):
    """Objects of pycuda's, which ends the process or leaks them if they go while their context is not current."""

    def __init__(self, context: Any, **objects: Any) -> None:
        super().__init__(objects)
        self._context = context
        self._keep = ctypes.pythonapi.Py_IncRef, ctypes.py_object  # Modules may be gone by the time that this goes.

    def __del__(self) -> None:
        try:
            self._context.push()
        except Exception:  # after a fork, or once the driver has shut down
            self._keep[0](self._keep[1](self))
        else:
            self.clear()
            self._context.pop()


class HardwareGpu(Gpu):
    name = "cuda"
    dlpack_device = (dlpack.CUDA, 0)

    def __init__(self) -> None:
        self._driver, self._library = _open_driver()
        self._current = _Current()
        self._process = os.getpid()
        try:
            self._context = self._driver.Device(0).retain_primary_context()
        except self._driver.Error as error:
            raise self.explain(error) from None
        self.failure = self._driver.Error
        with self._active():
            from pycuda.tools import DeviceMemoryPool

            self._pool = DeviceMemoryPool()
        # Only the thread that made these could free them, and the driver does so at exit anyway.
        for lasting in (self._context, self._pool):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(lasting))

    def explain(self, error: Exception) -> DeviceError:
        if os.getpid() != self._process:
            return DeviceError("CUDA cannot be used after a fork", hint='Start the process with the "spawn" method.')
        if isinstance(error, self._driver.MemoryError):
            return DeviceError(
                f"the GPU is out of memory: {error}", hint="Free some arrays, or work in smaller pieces."
            )
        return DeviceError(f"the GPU failed: {error}", hint='The target "cuda-sim" can say where a kernel goes wrong.')

    @contextmanager
    def _active(self) -> Iterator[None]:
        """pycuda ends the process if a thread exits with the context still pushed."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self._driver.Error as error:
            raise self.explain(error) from None

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise self.explain(RuntimeError(f"{name} gave error {status}"))

    @property
    def _handle(self) -> int:
        return int(self._current.stream.handle) if self._current.stream else 0

    # Memory

    def allocate(self, size: int) -> tuple[int, object]:
        if size >= 1 << 62:
            raise self.explain(self._driver.MemoryError(f"it cannot allocate {size:,} bytes"))
        with self._active():
            allocation = self._pool.allocate(size)
        return int(allocation), _Owned(self._context, allocation=allocation)

    def upload(self, address: int, source: Array) -> None:
        with self._active():
            self._driver.memcpy_htod_async(address, source, self._current.stream)
            self._wait()

    def download(self, destination: Array, address: int) -> None:
        with self._active():
            self._driver.memcpy_dtoh_async(destination, address, self._current.stream)
            self._wait()

    def copy(self, destination: int, source: int, size: int) -> None:
        with self._active():
            self._driver.memcpy_dtod_async(destination, source, size, self._current.stream)
            if self._current.stream:
                self._wait()

    # Streams

    def _wait(self) -> None:
        self._call("cuStreamSynchronize", ctypes.c_void_p(self._handle))

    def synchronize(self) -> None:
        with self._active():
            self._wait()

    def new_stream(self) -> AbstractContextManager[object]:
        with self._active():
            return _Stream(self, self._current, _Owned(self._context, stream=self._driver.Stream()))

    def _order(self, earlier: int, later: int) -> None:
        event = ctypes.c_void_p()
        self._call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
        self._call("cuEventRecord", event, ctypes.c_void_p(earlier))
        self._call("cuStreamWaitEvent", ctypes.c_void_p(later), event, 0)
        self._call("cuEventDestroy_v2", event)

    # Calls

    def load(
        self, ptx: bytes, target: Target, entries: Mapping[str, int], lines: Mapping[tuple[str, int], Span]
    ) -> dict[str, Launcher]:
        if not target.runs_here:
            hint = 'Build it for the target "cuda" on this machine.'
            raise DeviceError(f"this code is built for {target.arch}, but the GPU is {Target('cuda').arch}", hint=hint)
        launchers = _Owned(self._context)
        with self._active():
            module = self._driver.module_from_buffer(ptx)
            for name, shared_bytes in entries.items():
                function = module.get_function(name)
                if shared_bytes > _USUAL_SHARED_BYTES:
                    function.set_attribute(self._driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                # The public calls only pack their arguments for this one, and cannot pack every type.
                launchers[name] = function._launch_kernel
        return launchers

    def tensor_map(self, address: int, matrix: Matrix) -> bytes:
        """The driver counts axes from the last, and leaves out that one's stride."""
        rank, room = len(matrix.shape), ctypes.create_string_buffer(2 * MAP_BYTES)
        aligned = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        array = ctypes.c_void_p(address), wide(*matrix.shape[::-1]), wide(*matrix.byte_strides[-2::-1])
        boxes = narrow(*matrix.box[::-1]), narrow(*[1] * rank)
        options = _NOT_INTERLEAVED, _SWIZZLE_128, _FETCH_128, _FILL_WITH_ZEROS
        with self._active():
            self._call("cuTensorMapEncodeTiled", ctypes.c_void_p(aligned), _UINT16, rank, *array, *boxes, *options)
        return ctypes.string_at(aligned, MAP_BYTES)

    def begin(self, foreign_streams: Collection[int]) -> object:
        if foreign_streams:
            with self._active():
                for stream in foreign_streams:
                    self._order(stream, self._handle)
        self._context.push()
        return self._current.stream

    def end(self, foreign_streams: Collection[int]) -> None:
        try:
            for stream in foreign_streams:
                self._order(self._handle, stream)
            if self._current.stream:  # The pool may hand what the call frees to another stream.
                self._wait()
        finally:
            self._context.pop()


class _Stream(AbstractContextManager[object]):
    def __init__(self, gpu: HardwareGpu, current: _Current, owned: _Owned) -> None:
        self._gpu, self._current, self._owned = gpu, current, owned
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        self._outer.append(self._current.stream)
        self._current.stream = self._owned["stream"]

    def __exit__(self, *failure: object) -> None:
        try:
            self._gpu.synchronize()
        finally:
            self._current.stream = self._outer.pop()
