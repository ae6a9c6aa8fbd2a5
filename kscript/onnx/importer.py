"""Runs an ONNX graph on tracers, a node at a time. An operator without a definition here runs ONNX's own function."""

import functools
import inspect
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, defs, helper
from onnx.shape_inference import InferenceError

from kscript.errors import FormatError
from kscript.graph.tracing import Tracer
from kscript.graph.tracing.trace import NotKnownError, current
from kscript.onnx import arithmetic, layers, movement, recurrent, resize  # noqa: F401 (they fill the table)
from kscript.onnx.operators import OPERATORS, UnsupportedError, Value, fixed
from kscript.onnx.scan import loop, scan

OLDEST_OPSET, NEWEST_OPSET = 7, 29

_MOST_NESTED_FUNCTIONS = 64
_MISTAKES = (FormatError, InferenceError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_WITH_BODIES = ("If", "Loop", "Scan")


class NodeError(FormatError, ValueError):
    """A node cannot run on what it is given: the network is invalid, or does not take inputs of these shapes."""


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(entry): entry.version for entry in owner.opset_import}


def _domain(node: NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else str(node.domain)


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """An `OpSchema`, whose type stubs lack its functions, or None."""
    try:
        return defs.get_schema(node.op_type, opsets.get(_domain(node), 0), _domain(node))
    except (defs.SchemaError, TypeError):  # a name that is not UTF-8 arrives as bytes
        return None


def _is_defined(schema: Any) -> bool:
    """Whether this version of an operator has a definition here. Scan 8 had batches of sequences."""
    is_known = schema.name in (*OPERATORS, *_WITH_BODIES) and (schema.name, schema.since_version) != ("Scan", 8)
    return is_known and not schema.domain and schema.since_version <= NEWEST_OPSET


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _parsed(text: bytes) -> FunctionProto:
    function = FunctionProto()
    function.ParseFromString(text)
    return function


def _function_of(schema: Any, node: NodeProto, opset: int, inputs: Sequence[Value]) -> FunctionProto:
    if not schema.has_context_dependent_function:
        text = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, opset))
        return _parsed(text)
    types = [
        onnx.TypeProto()
        if x is None
        else helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for x in inputs
    ]
    version = _nearest(schema.context_dependent_function_opset_versions, opset)
    serialized = [each.SerializeToString() for each in types]
    text = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), serialized)
    if not text:
        raise UnsupportedError("ONNX has no function for it with these inputs and attributes")
    return _parsed(text)


@functools.cache
def _parameters(definition: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(definition).parameters


class Importer:
    """`read` gives the value of a tensor that is stored in the model."""

    def __init__(self, model: ModelProto, read: Callable[[TensorProto], Value]) -> None:
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._read = read
        self._depth = 0

    def unsupported(self, nodes: Iterable[NodeProto], opsets: Mapping[str, int], seen: set[object]) -> Iterator[str]:
        """The operator of each node that cannot be imported. `seen` has the functions that have been looked into."""
        for node in nodes:
            key, schema = (node.domain, node.op_type, node.overload), _schema(node, opsets)
            name, body = f"{_domain(node)}.{node.op_type}".removeprefix("."), self._functions.get(key)
            for branch in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
                yield from self.unsupported(branch.node, opsets, seen)
            if body is None:
                if schema is not None and (_is_defined(schema) or schema.has_context_dependent_function):
                    continue
                if schema is None or not schema.has_function:
                    yield name
                    continue
                body = _function_of(schema, node, opsets[_domain(node)], ())
            if key not in seen:
                missing = list(self.unsupported(body.node, {**opsets, **opsets_of(body)}, seen | {key}))
                yield from missing if key in self._functions else [name] * bool(missing)

    def run_graph(
        self,
        graph: GraphProto,
        outer: Mapping[str, Value],
        opsets: Mapping[str, int],
        passed: Mapping[str, AttributeProto],
    ) -> list[Value]:
        """`passed` has the attributes of the function that the graph is a part of."""
        values = ChainMap({tensor.name: self._read(tensor) for tensor in graph.initializer}, dict(outer))
        return self._run(graph.node, values, [output.name for output in graph.output], opsets, passed)

    def _run(
        self,
        nodes: Iterable[NodeProto],
        values: MutableMapping[str, Value],
        outputs: Sequence[str],
        opsets: Mapping[str, int],
        passed: Mapping[str, AttributeProto],
    ) -> list[Value]:
        for node in nodes:
            if not self._depth:
                current().label = str(node.name or next(iter(node.output), ""))
            try:
                inputs = [_lookup(values, name) if name else None for name in node.input]
                made = self._run_node(_with_attributes(node, passed), inputs, values, opsets, passed)
                wanted = [(name, made[at]) for at, name in enumerate(node.output) if name]
            except NotKnownError:
                raise
            except _MISTAKES as error:
                is_unsupported = isinstance(error, UnsupportedError) or "is not an element type" in str(error)
                place = f"{node.op_type} {current().label!r}" if not self._depth else node.op_type
                raise (UnsupportedError if is_unsupported else NodeError)(f"{place}: {error}") from error
            values.update({name: _settled(value) for name, value in wanted})
        return [values.get(name) if self._depth else _lookup(values, name) for name in outputs]

    def _run_node(
        self,
        node: NodeProto,
        inputs: Sequence[Value],
        values: Mapping[str, Value],
        opsets: Mapping[str, int],
        passed: Mapping[str, AttributeProto],
    ) -> Sequence[Value]:
        attributes, schema = {attribute.name: attribute for attribute in node.attribute}, _schema(node, opsets)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(function, inputs, opsets, defaults | attributes)
        if schema is None or not (_is_defined(schema) or schema.has_function or schema.has_context_dependent_function):
            raise UnsupportedError("the operator is not supported")
        if _is_defined(schema) and node.op_type in _WITH_BODIES:

            def step(name: str, given: Sequence[Value]) -> list[Value]:
                named = dict(zip((each.name for each in attributes[name].g.input), given, strict=True))
                return self.run_graph(attributes[name].g, {**values, **named}, opsets, passed)

            if node.op_type == "If":
                return step("then_branch" if fixed(inputs[0]) else "else_branch", ())
            if node.op_type == "Loop":
                return loop(functools.partial(step, "body"), inputs, outputs=len(node.output))
            options = {name: self._attribute(each) for name, each in attributes.items() if name != "body"}
            return scan(functools.partial(step, "body"), inputs, **options)
        if _is_defined(schema):
            return self._define(OPERATORS[node.op_type], node, inputs, opsets[""])
        defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}
        function = _function_of(schema, node, opsets[_domain(node)], inputs)
        return self._call(function, inputs, opsets, defaults | attributes)

    def _call(
        self,
        function: FunctionProto,
        inputs: Sequence[Value],
        opsets: Mapping[str, int],
        passed: Mapping[str, AttributeProto],
    ) -> list[Value]:
        if self._depth >= _MOST_NESTED_FUNCTIONS:
            raise ValueError("its function calls itself")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        self._depth += 1
        try:
            return self._run(function.node, values, function.output, {**opsets, **opsets_of(function)}, passed)
        finally:
            self._depth -= 1

    def _define(
        self, definition: Callable[..., Any], node: NodeProto, inputs: Sequence[Value], opset: int
    ) -> Sequence[Value]:
        attributes = {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        parameters = _parameters(definition)
        is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not is_open and (unknown := attributes.keys() - parameters.keys()):
            raise UnsupportedError(f"the attribute {', '.join(sorted(unknown))} is not supported")
        context = {"opset": opset, "outputs": max((at for at, name in enumerate(node.output, 1) if name), default=1)}
        given = inputs[: max((at for at, value in enumerate(inputs, 1) if value is not None), default=0)]
        made = definition(*given, **attributes, **{name: context[name] for name in context if name in parameters})
        return made if type(made) is tuple else (made,)

    def _attribute(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self._read(value)
        return value.decode() if isinstance(value, bytes) else value


def _lookup(values: Mapping[str, Value], name: str) -> Value:
    if name not in values:
        raise FormatError(f"{name!r} is read, but no input, initializer or earlier node makes it")
    return values[name]


def _settled(value: Value) -> Value:
    """An empty value is a constant, whatever it is made from."""
    if value is None or (isinstance(value, Tracer) and value.size):
        return value
    return np.empty(value.shape, value.dtype) if isinstance(value, Tracer) else np.asarray(value)


def _with_attributes(node: NodeProto, passed: Mapping[str, AttributeProto]) -> NodeProto:
    """In a function's body, an attribute may stand for one of the caller's."""
    if not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    resolved = NodeProto()
    resolved.CopyFrom(node)
    del resolved.attribute[:]
    for attribute in node.attribute:
        if (source := passed.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute) is not None:
            resolved.attribute.append(source)
            resolved.attribute[-1].name = attribute.name
    return resolved
