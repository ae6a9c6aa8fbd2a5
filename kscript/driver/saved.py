"""Saved kernels: `Compiled.save` and `ks.load`."""

import functools
import hashlib
import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kscript.driver.backends import compiled_for
from kscript.driver.compiled import Compiled, variants_from_json, variants_to_json
from kscript.driver.kernel import Kernel, parse
from kscript.errors import FormatError, KernelError
from kscript.runtime import container
from kscript.runtime.cache import compiler_version
from kscript.runtime.files import FilePath
from kscript.runtime.interface import Interface
from kscript.target import Target
from kscript_cpu.jit import known_routines, routines_code

if TYPE_CHECKING:
    from kscript.ir.nodes import Function

_MODEL_MAGIC = b"PK\x03\x04"
_ROUTINES = ("entry", "pool", "allocator", "sequence")


def _seal(header: Mapping[str, Any], blobs: Sequence[bytes]) -> str:
    """Code is run only with the very description that it was made for, and by the compiler that made it."""
    described = json.dumps({key: header[key] for key in header if key != "compiler"}, sort_keys=True)
    return hashlib.sha256(b"".join([compiler_version().encode(), described.encode(), *blobs])).hexdigest()


def to_bytes(compiled: Compiled, with_routines: bool = False) -> bytes:
    """The routines around kernels spare a machine with an empty cache from compiling anything."""
    variants, blobs = variants_to_json(compiled.compile_every_size())
    routines = _ROUTINES if with_routines and compiled.target == Target() else ()
    header = {
        "target": asdict(compiled.target),
        "interface": compiled.interface.to_json(),
        "script": compiled.built.script(),
        "original": None if compiled.kernel is compiled.built else compiled.kernel.script(),
        "variants": variants,
        "routines": routines,
        "python": sys.implementation.cache_tag,
    }
    blobs += map(routines_code, routines)
    return container.pack({"compiler": _seal(header, blobs), **header}, blobs)


def _function(script: str, name: str) -> "Function":
    try:
        return parse(script).function
    except KernelError as error:
        raise FormatError(f"the script in {name} cannot be read: {error}") from None


def _if_runs_here(fields: dict[str, Any]) -> Target | None:
    try:
        target = Target(cache_bytes=tuple(fields.pop("cache_bytes")), **fields)
    except ValueError:  # a CPU that only its own machine knows by name
        return None
    return target if target.runs_here else None


def from_bytes(data: bytes, name: str = "the data") -> Compiled:
    """Code from another compiler or for another machine is not run. Its script is built afresh for this one."""
    header, blobs = container.unpack(data, name)
    try:
        scripts = [header["script"], *filter(None, [header["original"]])]
        fields = header["target"]
        if header["compiler"] == _seal(header, blobs) and (target := _if_runs_here(fields)):
            interface = Interface.from_json(header["interface"])
            kernels = [Kernel.deferred(functools.partial(_function, text, name), interface) for text in scripts]
            compiled = compiled_for(kernels[0], target, kernels[-1])
            count = len(header["variants"])
            compiled.adopt(variants_from_json(header["variants"], blobs[:count]))
            if target.features == Target().features and header["python"] == sys.implementation.cache_tag:
                known_routines.update(zip(header["routines"], blobs[count:], strict=True))
            return compiled
        kernels, target = [Kernel(_function(text, name)) for text in scripts], Target(fields["kind"])
        if len({repr(kernel.interface._replace(large=0)) for kernel in kernels}) > 1:
            raise FormatError(f"the two scripts in {name} are not of one kernel")
        return compiled_for(kernels[0], target, kernels[-1])
    except (KernelError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{name} does not hold a kernel: {error!r}") from None


def load(path: FilePath) -> Any:
    """What `.save(path)` wrote. The file holds machine code, so load only files that you would run."""
    with open(path, "rb") as file:
        data = file.read(len(container.MAGIC))
        if data == container.MAGIC:
            data += file.read()
    if data.startswith(_MODEL_MAGIC):
        return importlib.import_module("kscript.graph.storage").load_model(path)
    return from_bytes(data, os.fspath(path))
