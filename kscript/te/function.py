"""From tensors to a kernel's IR."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kscript.analysis.normalize import normalize
from kscript.errors import KernelError
from kscript.ir.limits import deep_recursion
from kscript.ir.names import Names, identifier
from kscript.ir.nodes import Body, Buffer, Expr, For, Function, Param, Result, Var
from kscript.ir.traverse import bodies, expressions, replace_buffers, substitute, substitution, variables
from kscript.te.formula import Formula, origins_of
from kscript.te.loops import stage_loops
from kscript.te.reductions import Reduction
from kscript.te.tensor import Stage, Tensor


def _tensors_read(origins: Mapping[Buffer, object]) -> Iterator[Tensor]:
    for origin in origins.values():
        if isinstance(origin, Reduction):
            yield from _tensors_read(origin.origins)
        elif isinstance(origin, Tensor):
            yield origin


def _stages(outputs: Sequence[Tensor], passed: set[Buffer]) -> list[Stage]:
    """Producers before their consumers."""
    ordered: dict[Stage, None] = {}
    pending = [(tensor, False) for tensor in reversed(outputs)]
    while pending:
        tensor, inputs_are_done = pending.pop()
        if tensor.stage is None:
            if tensor.buffer not in passed:
                raise KernelError(f"the placeholder {tensor.name} is read, but is not in the kernel's list")
        elif inputs_are_done:
            ordered[tensor.stage] = None
        elif tensor.stage not in ordered:
            inputs = list(_tensors_read(origins_of(*tensor.stage.formulas)))
            pending += [(tensor, True), *((each, False) for each in reversed(inputs))]
    return list(ordered)


def stages_for(formulas: Sequence[Formula]) -> list[Stage]:
    """The stages that must run before `formulas`, which read no placeholder."""
    return _stages(list(_tensors_read(origins_of(*formulas))), set())


def _check_known(exprs: Sequence[Expr], known: set[Var]) -> None:
    if unknown := variables(*exprs) - known:
        var = min(unknown, key=lambda each: each.name)
        problem = {
            "size": f"no tensor in the kernel's list has the size {var.name} in its shape",
            "scalar": f"the scalar {var.name} is used, but is not in the kernel's list",
            "index": f"the axis {var.name} is used outside a reduction or a formula that runs over it",
        }
        raise KernelError(problem[var.role])


def _check_scopes(body: Body, known: set[Var]) -> None:
    for stmt in body:
        _check_known(expressions(stmt), known)
        for inner in bodies(stmt):
            _check_scopes(inner, known | {stmt.var} if isinstance(stmt, For) else known)


def _parameter(given: object) -> Param:
    if isinstance(given, Tensor):
        return Param(given.buffer)
    if isinstance(given, Formula) and isinstance(var := given.value.expr, Var) and var.role == "scalar":
        return Param(var, weak=given.value.weak)
    raise TypeError(f"a kernel's list holds tensors and te.scalar values, not {given!r}")


def _with_unique_names(function: Function) -> Function:
    names, declared = Names(), [param.value for param in function.params]
    declared += [*(result.buffer for result in function.results), *function.temporaries]
    fresh = {named: names.fresh(named.name) for named in declared}
    scalars = {var: replace(var, name=name) for var, name in fresh.items() if isinstance(var, Var) and var.name != name}
    buffers = {
        buffer: replace(buffer, name=name, shape=tuple(map(substitution(scalars), buffer.shape)))
        for buffer, name in fresh.items()
        if isinstance(buffer, Buffer) and (scalars or buffer.name != name)
    }
    renamed: dict[Buffer | Var, Buffer | Var] = dict([*scalars.items(), *buffers.items()])
    return replace(
        function,
        params=tuple(replace(param, value=renamed.get(param.value, param.value)) for param in function.params),
        body=replace_buffers(substitute(function.body, scalars), buffers) if renamed else function.body,
        temporaries=tuple(buffers.get(buffer, buffer) for buffer in function.temporaries),
        results=tuple(Result(buffers.get(result.buffer, result.buffer)) for result in function.results),
    )


def to_function(
    tensors: Sequence[Tensor | Formula], name: str = "kernel", fastmath: bool = False, returns: Sequence[Tensor] = ()
) -> Function:
    """A kernel that takes `tensors` and writes the computed ones among them. It allocates and returns `returns`."""
    params = tuple(map(_parameter, tensors))
    visible = [*(param.value for param in params), *(tensor.buffer for tensor in returns)]
    if len(set(visible)) < len(visible):
        twice = next(value for value in visible if visible.count(value) > 1)
        raise KernelError(f"{twice.name} is in the kernel's list twice")
    if any(tensor.stage is None for tensor in returns):
        raise KernelError("a kernel returns only computed tensors, not placeholders")
    arrays = [param.value for param in params if isinstance(param.value, Buffer)]
    known = {var for array in arrays for var in variables(*array.shape) if var.role == "size"}
    for array in arrays:
        if variables(*array.shape) - known:
            raise KernelError(f"{array.name} is passed in, so its shape is made of sizes and not of scalars")
    known |= {param.value for param in params if isinstance(param.value, Var)}
    with deep_recursion():
        stages = _stages([each for each in (*tensors, *returns) if isinstance(each, Tensor)], set(arrays))
        body = tuple(stmt for stage in stages for stmt in stage_loops(stage))
        _check_scopes(body, known)
        temporaries = tuple(dict.fromkeys(each for stage in stages for each in stage.buffers if each not in visible))
        results = tuple(Result(tensor.buffer) for tensor in returns)
        function = Function(identifier(name), params, body, temporaries, results, len(results) > 1, fastmath=fastmath)
        return normalize(_with_unique_names(function))
