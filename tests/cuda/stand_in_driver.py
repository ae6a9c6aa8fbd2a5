"""A libcuda.so.1 for machines with no GPU: the real pycuda runs on top of it, and ptxas and the simulator below.

`install` builds a library whose every function forwards its arguments to the method of `Driver` with that name.
"""

import ctypes
import itertools
import os
import re
import subprocess
import tempfile
import threading
from importlib.util import find_spec
from math import prod
from pathlib import Path

import numpy as np

from kscript_cuda.simulator.hopper import tensor_map
from kscript_cuda.simulator.memory import GlobalMemory
from kscript_cuda.simulator.parse import parse
from kscript_cuda.simulator.run import Kernel

INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, FAILED, UNSUPPORTED = (
    1,
    2,
    100,
    201,
    218,
    719,
    801,
)
MEMORY_BYTES = 64 << 20
_ARGUMENTS = 12
_USED_DIRECTLY = ["cuDeviceComputeCapability", "cuStreamWaitEvent", "cuTensorMapEncodeTiled"]
_NEED_NO_CONTEXT = re.compile("Init|Device|CtxPush|GetError")
_DO_NOTHING = re.compile("(Ctx|Stream)Synchronize|EventRecord|StreamWaitEvent|.*(Destroy|Unload|Release)")
_Hook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64 * _ARGUMENTS))


def _give(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def _numbers(address, count, kind=ctypes.c_uint64):
    return list((kind * count).from_address(address))


def _host_bytes(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Driver:
    """It is an H100. `calls` lists each call's name and arguments."""

    def __init__(self, has_device):
        self.has_device = has_device
        self.memory = GlobalMemory()
        self.calls, self.errors = [], []
        self._objects, self._shared_limits, self._handles = {}, {}, itertools.count(0x100)
        self._contexts = {}  # a stack for each thread
        self._message = ctypes.create_string_buffer(b"stand-in error")

    def names(self):
        return [name for name, _ in self.calls]

    def dispatch(self, symbol, arguments):
        name = re.sub(r"^cu|_v\d$", "", symbol.decode())
        self.calls.append((name, tuple(arguments.contents)))
        if not self._stack and not _NEED_NO_CONTEXT.match(name):
            return INVALID_CONTEXT
        if not hasattr(self, name):
            return 0 if _DO_NOTHING.match(name) else UNSUPPORTED
        try:
            return getattr(self, name)(*arguments.contents) or 0
        except Exception as error:
            self.errors.append(error)
            return FAILED

    @property
    def _stack(self):
        return self._contexts.setdefault(threading.get_ident(), [])

    def _new(self, address, *_, thing=None):
        _give(address, handle := next(self._handles))
        self._objects[handle] = thing

    DevicePrimaryCtxRetain = StreamCreate = EventCreate = _new

    def Init(self, *_):
        return 0 if self.has_device else NO_DEVICE

    def GetErrorString(self, status, address, *_):
        _give(address, ctypes.addressof(self._message))

    def DeviceGet(self, address, *_):
        _give(address, 0, ctypes.c_int)

    def DeviceComputeCapability(self, major, minor, *_):
        _give(major, 9, ctypes.c_int)
        _give(minor, 0, ctypes.c_int)

    def CtxPushCurrent(self, context, *_):
        self._stack.append(context)

    def CtxPopCurrent(self, address, *_):
        _give(address, self._stack.pop())

    def MemAlloc(self, address, size, *_):
        return OUT_OF_MEMORY if size > MEMORY_BYTES else _give(address, self.memory.allocate(size))

    def MemFree(self, address, *_):
        self.memory.free(address)

    def MemcpyHtoDAsync(self, to, source, size, *_):
        self.memory.write(to, _host_bytes(source, size))

    def MemcpyDtoHAsync(self, to, source, size, *_):
        _host_bytes(to, size)[:] = self.memory.read(source, size)

    def MemcpyDtoDAsync(self, to, source, size, *_):
        self.memory.write(to, self.memory.read(source, size).copy())

    def ModuleLoadDataEx(self, address, image, count, options, values, *_):
        ptx = ctypes.string_at(image)
        for length in range(1, count & 0xFFFFFFFF, 2):  # of each log
            _give(values + 8 * length, 0)
        if subprocess.run(["ptxas", "-arch=sm_90a", "-o", os.devnull, "-"], input=ptx).returncode:
            return INVALID_PTX
        return self._new(address, thing=parse(ptx.decode()))

    def ModuleGetFunction(self, address, module, name, *_):
        self._new(address, thing=Kernel(self._objects[module][ctypes.string_at(name).decode()]))

    def FuncSetAttribute(self, function, attribute, value, *_):
        assert attribute & 0xFFFFFFFF == 8, "only the limit on dynamic shared memory can be set"
        self._shared_limits[function] = value & 0xFFFFFFFF

    def LaunchKernel(self, function, *arguments):
        *extents, shared_bytes = (value & 0xFFFFFFFF for value in arguments[:7])
        if shared_bytes > self._shared_limits.get(function, 48 << 10) or not 0 < prod(extents[3:]) <= 1024:
            return INVALID_VALUE
        _, buffer, _, size = _numbers(arguments[9], 4)
        parameters = ctypes.string_at(buffer, _numbers(size, 1)[0])
        return self._objects[function].launch(extents[:3], extents[3:], shared_bytes, parameters, self.memory)

    def TensorMapEncodeTiled(self, address, type, rank, array, shape, strides, box, steps, *options):
        rank &= 0xFFFFFFFF
        is_as_simulated = [value & 0xFFFFFFFF for value in (type, *options[:2], options[3])] == [1, 0, 3, 0]
        if address % 128 or not is_as_simulated or set(_numbers(steps, rank, ctypes.c_uint32)) != {1}:
            return INVALID_VALUE
        byte_strides, extents = [*_numbers(strides, rank - 1)[::-1], 2], _numbers(box, rank, ctypes.c_uint32)[::-1]
        ctypes.memmove(address, tensor_map(array, 2, _numbers(shape, rank)[::-1], byte_strides, extents), 128)
        return 0


def install(has_device=True):
    """Call this before anything loads the driver. Later loads find the library by its name."""
    (extension,) = Path(find_spec("pycuda").origin).parent.glob("_driver*.so")
    wanted = {name.decode() for name in re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", extension.read_bytes())}
    names = [f"a{n}" for n in range(_ARGUMENTS)]
    forward = f"long all[] = {{{', '.join(names)}}}; return hook ? hook(__func__, all) : 0;"
    body = f"(long {', long '.join(names)}) {{ {forward} }}"
    source = "int (*hook)(const char *, long *);" + "".join(
        f"int {name}{body}\n" for name in {*wanted, *_USED_DIRECTLY}
    )
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "libcuda.so.1")
        command = ["cc", "-xc", "-", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)
        library = ctypes.CDLL(path)
    driver = Driver(has_device)
    driver.forward = _Hook(driver.dispatch)
    driver.hook = ctypes.c_void_p.in_dll(library, "hook")
    driver.hook.value = ctypes.cast(driver.forward, ctypes.c_void_p).value
    return driver
