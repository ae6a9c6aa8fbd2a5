"""Whole kernels as Python."""

from collections.abc import Sequence

from kscript.ir.dtypes import BOOL, DType
from kscript.ir.limits import deep_recursion
from kscript.ir.names import identifier
from kscript.ir.nodes import Buffer, Expr, Function, Param, Result, Stmt, Var
from kscript.ir.printer.expressions import ExpressionPrinter, quoted
from kscript.ir.printer.naming import Naming
from kscript.ir.printer.statements import INDENT, StatementPrinter
from kscript.ir.program import Program
from kscript.ir.traverse import subexpressions

_LINE_WIDTH = 120


def expression(expr: Expr) -> str:
    return ExpressionPrinter(Naming())(expr)


def statements(body: Sequence[Stmt]) -> str:
    printer = StatementPrinter(Naming())
    printer.body(body)
    return "\n".join(printer.lines)


def _definition(name: str, params: Sequence[str]) -> list[str]:
    line = f"def {identifier(name)}({', '.join(params)}):"
    if len(line) <= _LINE_WIDTH:
        return [line]
    return [f"def {identifier(name)}(", *(f"{INDENT}{param}," for param in params), "):"]


def _python_type(text: ExpressionPrinter, dtype: DType) -> str:
    return text.names.outer("bool" if dtype is BOOL else "float" if dtype.is_float else "int")


def _annotation(text: ExpressionPrinter, value: Buffer | Var) -> str:
    if isinstance(value, Buffer) and (kind := value.container):
        return f"{text.names.outer('ks')}.{kind.kind}[{', '.join(map(text.element_type, kind.elements))}]"
    shape = f"[{', '.join(map(text, value.shape)) or '()'}]" if isinstance(value, Buffer) else ""
    return text.element_type(value.dtype) + shape


def _parameters(text: ExpressionPrinter, params: Sequence[Param]) -> list[str]:
    printed: list[str] = []
    for param in params:
        if param.keyword_only and "*" not in printed:
            printed.append("*")
        annotation = _python_type(text, param.value.dtype) if param.weak else _annotation(text, param.value)
        printed.append(f"{param.name}: {annotation}" + (f" = {text.stored(param.default)}" if param.default else ""))
    return printed


def _result(text: ExpressionPrinter, result: Result) -> str:
    if not result.scalar:
        return text.names.of(result.buffer)
    cell = text.cell(result.buffer, ())
    return f"{_python_type(text, result.buffer.dtype)}({cell})" if result.weak else cell


def _results(text: ExpressionPrinter, function: Function) -> list[str]:
    results = [_result(text, result) for result in function.results]
    for back in function.handed_back:
        name = function.params[back.param].name
        results.insert(back.position, f"{text.names.outer('np')}.array({name})" if back.as_array else name)
    return results


def _declare_sizes(text: ExpressionPrinter, function: Function) -> list[str]:
    shapes = [size for param in function.params if isinstance(param.value, Buffer) for size in param.value.shape]
    names = [text.names.declare(size) for size in subexpressions(*shapes) if isinstance(size, Var)]
    targets = f"({names[0]},)" if len(names) == 1 else ", ".join(names)
    return [f"{targets} = {text.ks('sizes', quoted(' '.join(names)))}"] if names else []


def script(function: Function) -> str:
    """Python that parses back to an equal kernel."""
    names = Naming(param.name for param in function.params)
    printer = StatementPrinter(names)
    text = printer.text
    with deep_recursion():
        sizes = _declare_sizes(text, function)
        options = ["fastmath=True"] * function.fastmath + ["auto=False"] * (not function.auto)
        printer.line("@" + text.ks("kernel", *options).removesuffix("()"))
        printer.lines += _definition(
            function.name, _parameters(text, [param for param in function.params if not param.made])
        )
        with printer.indented():
            for param in function.params:
                if param.made:
                    printer.line(f"{param.name} = {_annotation(text, param.value)}()")
            printer.body(function.requires)
            for buffer in (*(result.buffer for result in function.results), *function.temporaries):
                printer.allocation(buffer)
            printer.body(function.body)
            results = _results(text, function)
            if results or function.returns_tuple:
                comma = "," * (function.returns_tuple and len(results) == 1)
                printer.line(f"return {', '.join(results) or '()'}{comma}")
    header = [*names.imports(), *sizes]
    return "\n".join([*header, *[""] * bool(header), *printer.lines, ""])


def program(lowered: Program) -> str:
    """A lowered kernel in the same notation, to be read only."""
    names = Naming()
    printer = StatementPrinter(names)
    params = []
    for argument in lowered.arguments:
        if isinstance(argument, Var):
            params.append(f"{names.declare(argument)}: {_annotation(printer.text, argument)}")
        else:
            name, shape = names.declare(argument.buffer), ", ".join(map(names.declare, argument.shape))
            params.append(f"{name}: {printer.text.element_type(argument.buffer.dtype)}[{shape or '()'}]")
    printer.lines += _definition(lowered.name, params)
    with deep_recursion(), printer.indented():
        printer.body(lowered.checks)
        for result in lowered.results:
            printer.allocation(result.buffer)
        printer.body(lowered.body)
        if lowered.results:
            printer.line(f"return {', '.join(names.of(result.buffer) for result in lowered.results)}")
    return "\n".join([*printer.lines, ""])
