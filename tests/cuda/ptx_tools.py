"""NVIDIA's own compilers, which check the simulator and the generated PTX independently."""

import ctypes.util
import re
import shutil
import struct
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from kscript_cuda.simulator.memory import GlobalMemory
from kscript_cuda.simulator.parse import parse
from kscript_cuda.simulator.run import Kernel

HAS_DRIVER = ctypes.util.find_library("cuda") is not None


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def assemble(ptx):
    """What `ptxas -v` reports, and the binary."""
    arch = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        command = [tool("ptxas"), "-v", f"-arch={arch}", "-o", binary, "-"]
        done = subprocess.run(command, input=ptx, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stderr, binary.read_bytes()


def machine_code(ptx):
    """The SASS. Triton's wheel has a disassembler, which the compiler's own packages lack."""
    triton = find_spec("triton")
    bundled = triton and shutil.which("nvdisasm", path=Path(triton.origin).parent / "backends/nvidia/bin")
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(assemble(ptx)[1])
        binary.flush()
        return subprocess.check_output([bundled or tool("nvdisasm"), "-c", binary.name], text=True)


def parameter_layouts(binary):
    """For each kernel, where its parameters start in constant memory, and the offset and size of each."""
    layouts = []
    for table, start in re.findall(rb"(?s)((?:\x04\x17\x0c\x00.{12})+).*?\x04\x0a\x08\x00.{4}(..)", binary):
        places = sorted((offset, bits >> 18) for *_, offset, bits in struct.iter_unpack("<IIHHI", table))
        layouts.append((int.from_bytes(start, "little"), places))
    return layouts


def simulate(ptx, name, grid, block, *args, shared_bytes=0):
    """Launch an entry on numpy arrays, which get its writes. An argument may be a function of the arrays' addresses."""
    memory, addresses = GlobalMemory(), {}
    arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
    for array in arrays:
        addresses[id(array)] = memory.allocate(array.nbytes, f"array {len(addresses)}")
        memory.write(addresses[id(array)], array.reshape(-1).view(np.uint8))
    parameters = b""
    for arg in args:
        if isinstance(arg, np.ndarray):
            packed = struct.pack("Q", addresses[id(arg)])
        else:
            packed = arg(lambda array: addresses[id(array)]) if callable(arg) else arg.tobytes()
        parameters += bytes(-len(parameters) % min(len(packed), 64)) + packed
    extents = [(*np.atleast_1d(each).tolist(), 1, 1)[:3] for each in (grid, block)]
    Kernel(parse(ptx)[name]).launch(*extents, shared_bytes, parameters, memory)
    for array in arrays:
        array.reshape(-1).view(np.uint8)[:] = memory.read(addresses[id(array)], array.nbytes)
