"""Calls under `py_func`: from the caller's arguments to sizes and typed scalars, for kernels and their helpers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from kscript.ir.evaluate import evaluate
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import Buffer, Param, Var
from kscript.ir.printer import expression
from kscript.ir.traverse import variables
from kscript.script import functions
from kscript.script.parser.facts import CallPath, Facts, facts_of
from kscript.script.parser.signature import default_values
from kscript.script.reference import containers
from kscript.script.reference.arithmetic import convert, weakened
from kscript.script.reference.rewrite import rewritten, widening
from kscript.script.source import Source


def _bound(signature: inspect.Signature, args: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    bound = signature.bind(*args, **keywords)
    bound.apply_defaults()
    return bound.arguments


def _array(buffer: Buffer, given: Any) -> np.ndarray[Any, Any]:
    if not isinstance(given, np.ndarray) and not hasattr(given, "__dlpack__"):
        raise TypeError(f"{buffer.name} must be an array of {buffer.dtype}, not a {type(given).__name__}")
    array = np.asarray(given) if isinstance(given, np.ndarray) else np.from_dlpack(given)
    if array.dtype != buffer.dtype.numpy:
        raise TypeError(f"{buffer.name} must be an array of {buffer.dtype}, not of {array.dtype}")
    if array.ndim != len(buffer.shape):
        raise ValueError(f"{buffer.name} must have rank {len(buffer.shape)}, but has the shape {array.shape}")
    return array


def _argument(param: Param, given: Any) -> Any:
    if isinstance(param.value, Buffer) and param.value.container:
        return containers.typed(param.value.container, given)
    if isinstance(param.value, Buffer):
        return _array(param.value, given)
    return (weakened if param.weak else convert)(given, param.value.dtype.numpy)


def _sizes(params: Sequence[Param], arguments: Mapping[str, Any]) -> dict[str, int]:
    buffers = [param.value for param in params if isinstance(param.value, Buffer) and not param.value.container]
    axes = [
        (buffer, *pair) for buffer in buffers for pair in zip(buffer.shape, arguments[buffer.name].shape, strict=True)
    ]
    known = {size: actual for _, size, actual in reversed(axes) if isinstance(size, Var)}
    for _, formula, actual in axes * len(axes):
        if len(unknown := variables(formula) - known.keys()) == 1:
            (size,) = unknown
            at_zero, at_one = (evaluate(formula, {**known, size: n}) for n in (0, 1))
            if at_one != at_zero:
                known[size] = max((actual - at_zero) // (at_one - at_zero), 0)
    for buffer, formula, actual in axes:
        known = dict.fromkeys(variables(formula), 0) | known  # such as N in `M * N` when M is 0
        if (wanted := evaluate(formula, known)) != actual:
            raise ValueError(f"{buffer.name} must have the size {expression(formula)} = {wanted}, but has {actual}")
    return {size.name: value for size, value in known.items()}


def _kernel(source: Source, params: Sequence[Param], facts: Facts, path: CallPath) -> Callable[..., Any]:
    function = rewritten(source, facts, path, partial(_inlined, facts))
    signature = source.signature(default_values(source))

    def call(*args: Any, **keywords: Any) -> Any:
        given = _bound(signature, args, keywords)
        arguments = given | {param.name: _argument(param, given[param.name]) for param in params}
        return function(_sizes(params, arguments), *arguments.values())

    return call


def _helper(source: Source, facts: Facts, path: CallPath) -> Callable[..., Any]:
    function, signature = rewritten(source, facts, path, partial(_inlined, facts)), source.signature(source.defaults)

    def call(sizes: Mapping[str, int], /, *args: Any, **keywords: Any) -> Any:
        if len(args) == len(signature.parameters):
            return function(sizes, *args)
        return function(sizes, *_bound(signature, args, keywords).values())

    return call


def _inlined(facts: Facts, path: CallPath, callee: Any) -> Callable[..., Any] | None:
    if isinstance(callee, functions.inline):
        return _helper(callee.source, facts, path)
    if not hasattr(type(callee), "py_func"):
        return None
    call = _kernel(callee.source, facts.callees[path], facts, path) if callee.source else callee.py_func
    return lambda _, /, *args, **keywords: call(*args, **keywords)


def python_function(source: Source) -> Callable[..., Any]:
    """The kernel as a Python function of numpy arrays and numbers."""

    @cache
    def prepared() -> tuple[Callable[..., Any], Callable[[Any], Any]]:
        facts = facts_of(source)
        with deep_recursion():
            return _kernel(source, facts.params, facts, ()), widening(facts.result)

    def py_func(*args: Any, **keywords: Any) -> Any:
        call, widen = prepared()
        with np.errstate(all="ignore"):
            return containers.returned(widen(call(*args, **keywords)))

    py_func.__name__ = py_func.__qualname__ = source.name
    return py_func
