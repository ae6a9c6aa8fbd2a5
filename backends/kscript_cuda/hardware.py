"""The device "cuda": the first GPU, in the primary context that torch and CuPy use too.

Work goes to the legacy default stream, except in a queue's tasks and where all of a call's memory is on one stream of
another library. pycuda takes no foreign stream, so the calls that need one go to the driver through ctypes.
"""

import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from kscript.errors import DeviceError, Span
from kscript.runtime import dlpack
from kscript.runtime.arguments import Array
from kscript.runtime.device import NativeContext
from kscript.target import Target
from kscript_cuda.device import MAP_BYTES, Extents, Gpu, Launcher, Matrix

_USUAL_SHARED_BYTES = 48 << 10  # A kernel has to ask for more.
_NO_TIMING = 2
_DYNAMIC_SHARED_LIMIT = 8
_END, _PARAMETERS, _PARAMETER_BYTES = range(3)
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


class _Launcher:
    """`by_pycuda` serves our own streams. Another library's stream comes as its number."""

    def __init__(self, by_pycuda: Launcher, handle: Callable[[], ctypes.c_void_p], call: Callable[..., None]) -> None:
        self.by_pycuda, self._handle, self._call = by_pycuda, functools.cache(handle), call

    def __call__(self, grid: Extents, block: Extents, parameters: bytes, shared_bytes: int, stream: object) -> None:
        if not isinstance(stream, int):
            return self.by_pycuda(grid, block, parameters, shared_bytes, stream)
        size, start = ctypes.c_size_t(len(parameters)), ctypes.cast(ctypes.c_char_p(parameters), ctypes.c_void_p)
        extra = (ctypes.c_void_p * 5)(_PARAMETERS, start, _PARAMETER_BYTES, ctypes.addressof(size), _END)
        return self._call(
            "cuLaunchKernel", self._handle(), *grid, *block, shared_bytes, ctypes.c_void_p(stream), None, extra
        )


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
        self.streams_in_use: list[object] = []
        switches = (self._library.cuCtxPushCurrent_v2, self._library.cuCtxPopCurrent_v2)
        push, pop = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in switches)
        self.native_context = NativeContext(self._context.handle, push, pop, id(self.streams_in_use))
        with self.active():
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
    def active(self) -> Iterator[None]:
        """pycuda ends the process if a thread exits with the context still pushed."""
        try:
            self._context.push()
            try:
                yield
            finally:
                self._context.pop()
        except self._driver.Error as error:
            raise self.explain(error) from None

    def call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise self.explain(RuntimeError(f"{name} gave error {status}"))

    @property
    def _handle(self) -> int:
        return int(self._current.stream.handle) if self._current.stream else 0

    # Memory

    def allocate(self, size: int) -> tuple[int, object]:
        if size >= 1 << 62:
            raise self.explain(self._driver.MemoryError(f"it cannot allocate {size:,} bytes"))
        with self.active():
            allocation = self._pool.allocate(size)
        return int(allocation), _Owned(self._context, allocation=allocation)

    def upload(self, address: int, source: Array) -> None:
        with self.active():
            self._driver.memcpy_htod_async(address, source, self._current.stream)
            self._wait()

    def download(self, destination: Array, address: int) -> None:
        with self.active():
            self._driver.memcpy_dtoh_async(destination, address, self._current.stream)
            self._wait()

    def copy(self, destination: int, source: int, size: int) -> None:
        with self.active():
            self._driver.memcpy_dtod_async(destination, source, size, self._current.stream)
            if self._current.stream:
                self._wait()

    # Streams

    def _wait(self) -> None:
        self.call("cuStreamSynchronize", ctypes.c_void_p(self._handle))

    def synchronize(self) -> None:
        with self.active():
            self._wait()

    def new_stream(self) -> AbstractContextManager[object]:
        with self.active():
            return _Stream(self, self._current, _Owned(self._context, stream=self._driver.Stream()))

    def _order(self, earlier: int, later: int) -> None:
        event = ctypes.c_void_p()
        self.call("cuEventCreate", ctypes.byref(event), _NO_TIMING)
        self.call("cuEventRecord", event, ctypes.c_void_p(earlier))
        self.call("cuStreamWaitEvent", ctypes.c_void_p(later), event, 0)
        self.call("cuEventDestroy_v2", event)

    # Calls

    def load(
        self, ptx: bytes, target: Target, entries: Mapping[str, int], lines: Mapping[tuple[str, int], Span]
    ) -> dict[str, Launcher]:
        if not target.runs_here:
            hint = 'Build it for the target "cuda" on this machine.'
            raise DeviceError(f"this code is built for {target.arch}, but the GPU is {Target('cuda').arch}", hint=hint)
        launchers, second_copy = _Owned(self._context), functools.cache(functools.partial(_DriverModule, self, ptx))
        with self.active():
            module = self._driver.module_from_buffer(ptx)
            for name, shared_bytes in entries.items():
                function = module.get_function(name)
                if shared_bytes > _USUAL_SHARED_BYTES:
                    function.set_attribute(self._driver.function_attribute.MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
                handle = functools.partial(_function_in, second_copy, name, shared_bytes)
                # The public calls only pack their arguments for this one, and cannot pack every type.
                launchers[name] = _Launcher(function._launch_kernel, handle, self.call)
        return launchers

    def on_default_stream(self, launcher: Launcher) -> Launcher:
        assert isinstance(launcher, _Launcher)
        return launcher.by_pycuda

    def tensor_map(self, address: int, matrix: Matrix) -> bytes:
        """The driver counts axes from the last, and leaves out that one's stride."""
        rank, room = len(matrix.shape), ctypes.create_string_buffer(2 * MAP_BYTES)
        aligned = ctypes.addressof(room) + -ctypes.addressof(room) % MAP_BYTES
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        array = ctypes.c_void_p(address), wide(*matrix.shape[::-1]), wide(*matrix.byte_strides[-2::-1])
        boxes = narrow(*matrix.box[::-1]), narrow(*[1] * rank)
        options = _NOT_INTERLEAVED, _SWIZZLE_128, _FETCH_128, _FILL_WITH_ZEROS
        with self.active():
            self.call("cuTensorMapEncodeTiled", ctypes.c_void_p(aligned), _UINT16, rank, *array, *boxes, *options)
        return ctypes.string_at(aligned, MAP_BYTES)

    def begin(self, streams: Collection[int], allocates: bool) -> object:
        own = self._current.stream
        if any(streams):
            if len(streams) == 1 and not allocates and own is None:
                (own,) = streams
            else:
                with self.active():
                    for stream in filter(None, streams):
                        self._order(stream, self._handle)
        self._context.push()
        return own

    def end(self, streams: Collection[int], own: object) -> None:
        try:
            if not isinstance(own, int):
                for stream in filter(None, streams):
                    self._order(self._handle, stream)
                if own is not None:  # The pool may hand what the call frees to another stream.
                    self._wait()
        finally:
            self._context.pop()


class _DriverModule:
    """Code that is loaded again for other libraries' streams, because pycuda hides the handles of its own."""

    def __init__(self, gpu: HardwareGpu, ptx: bytes) -> None:
        self._gpu, self._handle = gpu, ctypes.c_void_p()
        gpu.call("cuModuleLoadDataEx", ctypes.byref(self._handle), ptx, 0, None, None)
        weakref.finalize(self, _unload, gpu, self._handle).atexit = False

    def function(self, name: str, shared_bytes: int) -> ctypes.c_void_p:
        self._gpu.call("cuModuleGetFunction", ctypes.byref(found := ctypes.c_void_p()), self._handle, name.encode())
        if shared_bytes > _USUAL_SHARED_BYTES:
            self._gpu.call("cuFuncSetAttribute", found, _DYNAMIC_SHARED_LIMIT, shared_bytes)
        return found


def _function_in(module: Callable[[], _DriverModule], name: str, shared_bytes: int) -> ctypes.c_void_p:
    return module().function(name, shared_bytes)


def _unload(gpu: HardwareGpu, module: ctypes.c_void_p) -> None:
    with suppress(DeviceError), gpu.active():  # which fails after a fork
        gpu.call("cuModuleUnload", module)


class _Stream(AbstractContextManager[object]):
    def __init__(self, gpu: HardwareGpu, current: _Current, owned: _Owned) -> None:
        self._gpu, self._current, self._owned = gpu, current, owned
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        self._outer.append(self._current.stream)
        self._gpu.streams_in_use.append(self)
        self._current.stream = self._owned["stream"]

    def __exit__(self, *failure: object) -> None:
        try:
            self._gpu.synchronize()
        finally:
            self._current.stream = self._outer.pop()
            self._gpu.streams_in_use.remove(self)
