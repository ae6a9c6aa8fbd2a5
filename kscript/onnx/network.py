"""Reading an ONNX file into a `Network`."""

import functools
import os
import tempfile
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

try:
    import onnx
except ImportError as error:
    raise ImportError("ONNX networks need the onnx package: pip install onnx") from error
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from kscript.errors import FormatError
from kscript.graph.graph import Graph
from kscript.graph.kernels import FusedKernel
from kscript.graph.model import Model, Port, Progress, shapes_at
from kscript.graph.nodes import Input, Node, ordered
from kscript.graph.plan import as_bytes, digest_of
from kscript.graph.storage import NETWORK, array_member, read_into
from kscript.graph.tracing import Trace, Tracer, lift
from kscript.graph.tracing.trace import NotKnownError
from kscript.ir.dtypes import DTYPES
from kscript.ir.limits import deep_recursion
from kscript.onnx.importer import OLDEST_OPSET, Importer, NodeError, opsets_of
from kscript.onnx.operators import UnsupportedError, element_type
from kscript.runtime.arguments import Array
from kscript.runtime.files import FilePath
from kscript.target import Target, as_target

_MEMBER = "member"
_KEPT_IN_MEMORY = 1 << 20  # bytes
_LARGE_TENSOR = 1 << 10  # elements


class _ImportTrace(Trace):
    """Only `operators.fixed` may ask for an input's value, so that no arithmetic on data falls to numpy unnoticed."""

    def can_know(self, node: Node) -> bool:
        return not any(isinstance(each, Input) for each in ordered([node]))

    def value_of(self, node: Node) -> Array:
        if not super().can_know(node):
            names = ", ".join(each.name for each in ordered([node]) if isinstance(each, Input))
            raise NotKnownError(f"a shape in this network depends on the values of {names}", hint="Build and call it.")
        return super().value_of(node)


def _port(value: ValueInfoProto) -> Port:
    if not value.type.HasField("tensor_type"):
        raise UnsupportedError(f"{value.name} is not a tensor")
    tensor = value.type.tensor_type
    if not tensor.elem_type or tensor.elem_type not in TensorProto.DataType.values():
        raise FormatError(f"the input {value.name} has no element type")
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return Port(value.name, element_type(tensor.elem_type).name, shape if tensor.HasField("shape") else None)


def _to_array(tensor: TensorProto) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise FormatError(f"the external data of {tensor.name!r} is not loaded", hint="Give from_onnx the file's path.")
    try:
        array: Array = numpy_helper.to_array(tensor)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(f"the tensor {tensor.name!r} cannot be read: {error}") from None
    return array


class Network:
    """An ONNX network, which gives a `Graph` for each shape of its `inputs`.

    Its weights wait in `archive`, and take memory only while a graph is made. `operations`, `kernels`, `optimize` and
    printing are those of `specialize()`.
    """

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.archive, self.name = archive, name
        self._model = ModelProto.FromString(archive.read(NETWORK))
        graph = self._model.graph
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = tuple(_port(value) for value in graph.input if value.name not in stored)
        self.outputs = tuple(value.name for value in graph.output)
        self.operators = Counter(node.op_type for node in graph.node)

    def _read(self, tensor: TensorProto) -> Array:
        if [entry.key for entry in tensor.external_data] != [_MEMBER]:
            return _to_array(tensor)
        array = np.empty(tuple(tensor.dims), element_type(tensor.data_type))
        read_into(self.archive, tensor.external_data[0].value, as_bytes(array))
        return array

    def _graph(self, shapes: Sequence[tuple[int, ...]], values: Sequence[Any] = ()) -> Graph:
        trace = _ImportTrace(owns_arrays=True)
        trace.inputs = [
            Input(shape, DTYPES[port.dtype], (), port.name) for port, shape in zip(self.inputs, shapes, strict=True)
        ]
        trace.known = dict(zip(trace.inputs, values, strict=False))
        with deep_recursion(), trace.recording(), np.errstate(all="ignore"):
            given = {
                x.name: np.empty(shape, x.dtype.numpy) if 0 in shape else Tracer(x)
                for x, shape in zip(trace.inputs, shapes, strict=True)
            }
            made = Importer(self._model, self._read).run_graph(self._model.graph, given, opsets_of(self._model), {})
            if odd := [value.dtype.name for value in made if value.dtype.name not in DTYPES]:
                raise UnsupportedError(f"outputs of the type {odd[0]} are not supported")
            outputs = [lift(value).node for value in made]
        return trace.graph(self.name, outputs, fastmath=True)

    def graph_for(self, arrays: Sequence[Any]) -> Graph:
        """The graph for inputs of these shapes, and of these values where a shape depends on them."""
        named: dict[str, tuple[str, int]] = {}
        for port, array in zip(self.inputs, arrays, strict=True):
            for name, length in zip(port.shape or (), array.shape, strict=False):
                if isinstance(name, str) and name not in ("None", "?"):
                    first, expected = named.setdefault(name, (port.name, length))
                    if length != expected:
                        raise ValueError(f"{self.name}: {name} is {expected} in {first}, but {length} in {port.name}")
        return self._graph([array.shape for array in arrays], arrays)

    def specialize(self, /, **sizes: int) -> Graph:
        """The graph with its named dimensions set: `network.specialize(batch=8)`. Those that are left out are 1."""
        return self._graph(shapes_at(self.inputs, sizes))

    def usual_graph(self) -> Graph | None:
        try:
            return self.specialize()
        except (NodeError, NotKnownError):
            return None

    @functools.cached_property
    def _shown(self) -> Graph:
        return self.specialize()

    @property
    def operations(self) -> list[Node]:
        return self._shown.operations

    @property
    def kernels(self) -> list[FusedKernel]:
        return self._shown.kernels

    def optimize(self, target: str | Target | None = None) -> Graph:
        return self._shown.optimize(target)

    def build(self, target: str | Target = "cpu", progress: Progress = iter) -> Model:
        """With static shapes it is compiled now, and otherwise for each shape on first use."""
        model = Model(self.name, self.inputs, self.outputs, as_target(target), self)
        if all(port.is_static for port in self.inputs):
            with suppress(NotKnownError):
                model.compile(self.specialize(), progress)
                model.source = None
        return model

    def __repr__(self) -> str:
        return f"<network {self.name}({', '.join(map(str, self.inputs))}) -> {', '.join(self.outputs)}>"

    def __str__(self) -> str:
        return str(self.usual_graph() or repr(self))

    def _repr_svg_(self) -> str | None:
        graph = self.usual_graph()
        return graph._repr_svg_() if graph else None


def _parsed(source: FilePath | bytes | IO[bytes] | ModelProto, name: str) -> ModelProto:
    """A copy that is ours to change."""
    model = ModelProto()
    if isinstance(source, ModelProto):
        model.CopyFrom(source)
        return model
    if isinstance(source, (str, os.PathLike)):
        data = Path(source).read_bytes()
    else:
        data = source if isinstance(source, bytes) else source.read()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise FormatError(f"{name} is cut short or damaged, or is not an ONNX file: {error}") from None
    try:
        if isinstance(source, (str, os.PathLike)):
            onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(source)))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise FormatError(f"the external data of {name} cannot be read: {error}") from None
    return model


def _check(model: ModelProto, name: str) -> None:
    opsets = opsets_of(model)
    if not opsets or not model.graph.output:
        raise FormatError(f"{name} is cut short or damaged, or is not an ONNX file: it has no opset or no outputs")
    if not all(isinstance(part.name, str) for part in (model.graph, *model.graph.input, *model.graph.output)):
        raise FormatError(f"{name} is damaged: a name in it is not UTF-8")
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opsets.get("", OLDEST_OPSET) <= newest:
        problem = f"{name} has opset {opsets['']}, and the supported ones are {OLDEST_OPSET} to {newest}"
        raise UnsupportedError(problem, hint="Convert it with onnx.version_converter, or upgrade the onnx package.")
    if missing := Counter(Importer(model, _to_array).unsupported(model.graph.node, opsets, set())):
        listed = (
            operator if count == 1 else f"{operator} ({count} nodes)" for operator, count in sorted(missing.items())
        )
        raise UnsupportedError(f"{name} uses operators that are not supported: {', '.join(listed)}")
    if model.graph.sparse_initializer:
        raise UnsupportedError(f"{name} has sparse initializers, which are not supported")


def _archived(model: ModelProto) -> zipfile.ZipFile:
    """Moves the large tensors out of `model`, as the external data of a copy of it in the same archive."""
    file = tempfile.SpooledTemporaryFile(_KEPT_IN_MEMORY)  # noqa: SIM115 (it lives as long as the archive)
    with zipfile.ZipFile(file, "w") as archive:
        for tensor in model.graph.initializer:
            array = _to_array(tensor)
            if array.size >= _LARGE_TENSOR and array.dtype.name in DTYPES:
                member = array_member(digest_of(as_bytes(array)))
                if member not in archive.NameToInfo:
                    archive.writestr(member, as_bytes(array).data)
                tensor.CopyFrom(TensorProto(name=tensor.name, dims=array.shape, data_type=tensor.data_type))
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key=_MEMBER, value=member)
        archive.writestr(NETWORK, model.SerializeToString())
    return zipfile.ZipFile(file)


def read_network(source: FilePath | bytes | IO[bytes] | ModelProto) -> Network:
    is_path = isinstance(source, (str, os.PathLike))
    if not is_path and not isinstance(source, (bytes, ModelProto)) and not hasattr(source, "read"):
        raise TypeError(f"from_onnx takes a path, bytes, an open file or an onnx.ModelProto, not {source!r}")
    shown = str(source) if is_path else "the network"
    model = _parsed(source, shown)
    _check(model, shown)
    return Network(_archived(model), Path(shown).stem if is_path else model.graph.name or "network")
