"""Saved models. The file is a zip archive, which docs/models.md describes."""

from __future__ import annotations

import functools
import io
import json
import operator
import os
import pkgutil
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from kscript.driver.saved import from_bytes, to_bytes
from kscript.errors import FormatError
from kscript.graph.model import Model, Port, Source
from kscript.graph.plan import Launch, Operand, Plan, Spec, place_constants
from kscript.runtime.arguments import Array
from kscript.runtime.files import FilePath
from kscript.target import Target

if TYPE_CHECKING:
    from kscript.graph.graph import Graph

NETWORK = "network.onnx"

_MANIFEST, _VERSION = "model.json", 1
_CHUNK_BYTES = 1 << 18


def array_member(digest: str) -> str:
    return f"arrays/{digest}"


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise FormatError(f"{name} is cut short or damaged, or is not a model that kscript saved: {error}") from None


def read_into(archive: zipfile.ZipFile, member: str, memory: Array) -> None:
    with _reading(archive.filename), archive.open(member) as file:
        if archive.getinfo(member).file_size != len(memory):
            raise EOFError(f"{member} has the wrong size")
        for start in range(0, len(memory), _CHUNK_BYTES):
            memory[start : start + _CHUNK_BYTES] = np.frombuffer(file.read(_CHUNK_BYTES), np.uint8)


def _describe(plan: Plan, numbers: dict[Any, int]) -> dict[str, Any]:
    return {
        **{"inputs": plan.inputs, "outputs": plan.outputs, "arena_bytes": plan.arena_bytes, "launches": plan.launches},
        "pins": [(at, data.hex()) for at, data in plan.pins.items()],
        "constants": {digest: len(data) for digest, data in plan.constants.items()},
        "kernels": [numbers.setdefault(kernel, len(numbers)) for kernel in plan.kernels],
    }


def model_bytes(model: Model) -> memoryview:
    numbers: dict[Any, int] = {}
    manifest = {"version": _VERSION, "name": model.__name__, "target": model.target.kind, "inputs": model.inputs}
    manifest |= {"outputs": model.outputs, "plans": [_describe(plan, numbers) for plan in model.plans]}
    members: dict[str, bytes | memoryview] = {_MANIFEST: json.dumps(manifest).encode()}
    members |= {f"kernels/{number}": to_bytes(kernel, with_routines=not number) for kernel, number in numbers.items()}
    members |= {array_member(digest): data.data for plan in model.plans for digest, data in plan.constants.items()}
    source, buffer = model.source and model.source.archive, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
        for name in source.namelist() if source else ():
            if source and name not in members and (name == NETWORK or name.startswith(array_member(""))):
                with (
                    _reading(source.filename),
                    source.open(name) as old,
                    archive.open(name, "w", force_zip64=True) as new,
                ):
                    shutil.copyfileobj(old, new)
    return buffer.getbuffer()


class _SavedNetwork:
    """The ONNX network in a saved model. It is read, and the onnx package imported, only for a new shape."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self._name = archive, name

    @functools.cached_property
    def _network(self) -> Source:
        with _reading(self.archive.filename):
            network: Source = pkgutil.resolve_name("kscript.onnx.network:Network")(self.archive, self._name)
        return network

    def graph_for(self, arrays: Sequence[Any]) -> Graph:
        return self._network.graph_for(arrays)

    def usual_graph(self) -> Graph | None:
        return self._network.usual_graph()


def _spec(fields: Sequence[Any]) -> Spec:
    return Spec(tuple(map(operator.index, fields[0])), fields[1])


def _checked(plan: Plan) -> Plan:
    """The native code takes the operands on trust."""
    ports = (spec.total_bytes for spec in (*plan.inputs, *plan.outputs))
    room = dict(enumerate([*ports, plan.arena_bytes, *map(len, plan.constants.values())]))
    for kernel, operands, label in plan.launches:
        for parameter, (block, offset, spec) in zip(plan.kernels[kernel].interface.parameters, operands, strict=True):
            is_inside = min((offset, *spec.shape)) >= 0 and offset + spec.total_bytes <= room[block]
            if not is_inside or (parameter.dtype.name, parameter.rank or 0) != (spec.dtype, len(spec.shape)):
                raise ValueError(f"the operand {parameter.name} of the layer {label} does not fit")
    return plan


def _plan(fields: dict[str, Any], archive: zipfile.ZipFile, kernels: Sequence[Any]) -> Plan:
    launches = (
        Launch(
            kernel,
            tuple(Operand(block, operator.index(offset), _spec(spec)) for block, offset, spec in operands),
            label,
        )
        for kernel, operands, label in fields["launches"]
    )
    return Plan(
        tuple(map(_spec, fields["inputs"])),
        tuple(map(_spec, fields["outputs"])),
        {at: bytes.fromhex(data) for at, data in fields["pins"]},
        fields["arena_bytes"],
        place_constants(fields["constants"], lambda digest, memory: read_into(archive, array_member(digest), memory)),
        tuple(kernels[number] for number in fields["kernels"]),
        tuple(launches),
    )


def load_model(path: FilePath | io.BytesIO) -> Model:
    name = "the data" if isinstance(path, io.BytesIO) else os.fspath(path)
    with _reading(name):
        archive = zipfile.ZipFile(path)
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["version"] != _VERSION:
            problem = f"{name} has format {manifest['version']}, and this kscript reads format {_VERSION}"
            raise FormatError(problem, hint="Compile the model again.")
        count = 1 + max((number for plan in manifest["plans"] for number in plan["kernels"]), default=-1)
        kernels = [from_bytes(archive.read(f"kernels/{number}"), name) for number in range(count)]
        ports = [
            Port(port, dtype, None if shape is None else tuple(shape)) for port, dtype, shape in manifest["inputs"]
        ]
        source = _SavedNetwork(archive, manifest["name"]) if NETWORK in archive.namelist() else None
        model = Model(manifest["name"], ports, manifest["outputs"], Target(manifest["target"]), source)
        model.plans = [_checked(_plan(fields, archive, kernels)) for fields in manifest["plans"]]
    return model
