"""Saved kernels: `Compiled.save` and `ks.load`."""

import functools
import importlib
import os
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from kscript.driver.backends import compiled_class
from kscript.driver.compiled import Compiled, variants_from_json, variants_to_json
from kscript.driver.kernel import Kernel, parse
from kscript.errors import FormatError, KernelError
from kscript.runtime import container
from kscript.runtime.cache import compiler_version
from kscript.runtime.files import FilePath
from kscript.runtime.interface import Interface
from kscript.target import Target

if TYPE_CHECKING:
    from kscript.ir.nodes import Function

_MODEL_MAGIC = b"PK\x03\x04"


def to_bytes(compiled: Compiled) -> bytes:
    variants, blobs = variants_to_json(compiled.compile_every_size())
    header = {
        "compiler": compiler_version(),
        "target": asdict(compiled.target),
        "interface": compiled.interface.to_json(),
        "script": compiled.built.script(),
        "original": None if compiled.kernel is compiled.built else compiled.kernel.script(),
        "variants": variants,
    }
    return container.pack(header, blobs)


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
        scripts = list(filter(None, (header["script"], header["original"])))
        fields = header["target"]
        if header["compiler"] == compiler_version() and (target := _if_runs_here(fields)):
            interface = Interface.from_json(header["interface"])
            kernels = [Kernel.deferred(functools.partial(_function, text, name), interface) for text in scripts]
            compiled = compiled_class(target.kind)(kernels[0], target, kernels[-1])
            compiled.adopt(variants_from_json(header["variants"], blobs))
            return compiled
        kernels, target = [Kernel(_function(text, name)) for text in scripts], Target(fields["kind"])
        return compiled_class(target.kind)(kernels[0], target, kernels[-1])
    except (LookupError, TypeError, ValueError) as error:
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
