"""A function's syntax tree, where it stands, and what the names that it uses meant when it was defined."""

import ast
import builtins
import importlib
import inspect
import sys
import textwrap
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from kscript.errors import KernelError, Span
from kscript.script.annotations import Size, sizes

MAX_TEXT_LENGTH = 1_000_000  # characters given to ks.parse

_TEXT_FILE = "<kernel>"
_MODULES = {"ks": "kscript", "np": "numpy", "math": "math"}
_OPTIONS = ("fastmath", "auto")


@dataclass(frozen=True, slots=True, eq=False)
class Source:
    """The positions in `tree` are those in `file`, of which `lines` start at `first_line`.

    `annotations` and `defaults` hold, by parameter, what Python has evaluated already; the rest is read from `tree`.
    `options` are the decorator's keywords, for text only.
    """

    tree: ast.FunctionDef
    file: str
    first_line: int
    lines: Sequence[str]
    names: Mapping[str, Any]
    annotations: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, bool] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.tree.name

    @property
    def untyped(self) -> list[str]:
        """The parameters that have no annotation."""
        args = self.tree.args
        every = (*args.posonlyargs, *args.args, *args.kwonlyargs)
        return [arg.arg for arg in every if arg.annotation is None and arg.arg not in self.annotations]

    def signature(self, defaults: Mapping[str, Any]) -> inspect.Signature:
        args, parameter = self.tree.args, inspect.Parameter
        kinds: list[tuple[ast.arg, Any]] = [
            (arg, parameter.POSITIONAL_OR_KEYWORD) for arg in (*args.posonlyargs, *args.args)
        ]
        kinds += [(arg, parameter.KEYWORD_ONLY) for arg in args.kwonlyargs]
        return inspect.Signature(
            [parameter(arg.arg, kind, default=defaults.get(arg.arg, parameter.empty)) for arg, kind in kinds]
        )

    def is_list(self, node: ast.expr) -> bool:
        """A constant list is read as a tuple, but as an index it picks rows where a tuple picks one cell."""
        if not isinstance(node, ast.Name):
            return isinstance(node, ast.List)
        return node.id in _list_names(self)

    def span(self, node: ast.expr | ast.stmt | ast.arg | ast.keyword) -> Span:
        return _span(self.file, self.lines[node.lineno - self.first_line], node)


@lru_cache(maxsize=64)
def _list_names(source: Source) -> set[str]:
    nodes = list(ast.walk(source.tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    lists = [node.targets[0] for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.List)]
    found = {name.id for name in names if name in lists or isinstance(source.names.get(name.id), list)}
    others = {name.id for name in names if isinstance(name.ctx, ast.Store) and name not in lists}
    return found - others - {node.arg for node in nodes if isinstance(node, ast.arg)}


def _span(file: str, line: str, node: ast.expr | ast.stmt | ast.arg | ast.keyword) -> Span:
    text = line.rstrip("\n")
    start, stop = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
    if not text.isascii():  # the tree counts bytes
        start, stop = (len(text.encode()[:offset].decode()) for offset in (start, stop))
    return Span(file, node.lineno, start, len(text) if stop is None else stop, text)


def _syntax_tree(text: str, file: str) -> list[ast.stmt]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, file).body
    except SyntaxError as error:
        start = (error.offset or 1) - 1
        span = Span(file, error.lineno or 1, start, start + 1, (error.text or "").rstrip("\n"))
        raise KernelError(f"this is not valid Python: {error.msg}", span) from None
    except (RecursionError, MemoryError):
        raise KernelError("this text nests too deeply", hint="Split long expressions over several locals.") from None
    except ValueError as error:
        raise KernelError(f"this is not valid Python: {error}") from None


def _global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)


def _defining_locals(code: CodeType) -> Mapping[str, Any]:
    """Annotations that Python does not evaluate may name locals of the enclosing scope, which no closure holds."""
    frame = inspect.currentframe()
    while frame is not None and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def _annotation_names(tree: ast.FunctionDef, every: bool) -> set[str]:
    """The names in the annotations of locals, and with `every` also in those of parameters."""
    roots = [arg.annotation for arg in (*tree.args.posonlyargs, *tree.args.args, *tree.args.kwonlyargs) if every]
    pending: list[ast.stmt] = list(tree.body)
    while pending:
        stmt = pending.pop()
        pending += [*getattr(stmt, "body", ()), *getattr(stmt, "orelse", ())]
        roots.append(getattr(stmt, "annotation", None))
    return {node.id for root in roots if root for node in ast.walk(root) if isinstance(node, ast.Name)}


def _captured(function: FunctionType, tree: ast.FunctionDef, postponed: bool) -> Mapping[str, Any]:
    code, module = function.__code__, function.__globals__
    names = {name: module[name] for name in _global_names(code) if name in module}
    if wanted := _annotation_names(tree, postponed):
        scope = ChainMap(dict(_defining_locals(code)), module)
        names.update({name: scope[name] for name in wanted if name in scope})
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    names.update(_type_parameters(tree))
    # A name that is defined only further down, such as another helper, is looked up when it is needed.
    return ChainMap(names, module, vars(builtins))


def _type_parameters(tree: ast.FunctionDef) -> dict[str, Size]:
    return {parameter.name: Size(parameter.name) for parameter in getattr(tree, "type_params", ())}


def source_of(function: object) -> Source:
    """Read a Python function's source and take a snapshot of the names that it uses."""
    if not isinstance(function, FunctionType):
        raise TypeError(f"a kernel is made from a function written with def, not from {function!r}")
    function = inspect.unwrap(function)
    assert isinstance(function, FunctionType)
    code = function.__code__
    if code.co_name == "<lambda>":
        raise KernelError("a lambda cannot be a kernel or a helper", hint="Write it with def.")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except OSError:
        raise KernelError(
            f"Python kept no source for {code.co_name}, as happens in exec and in the prompt before Python 3.13",
            hint="Put the function in a file, or give its text to ks.parse.",
        ) from None
    # Padding keeps every line and column where it is in the file.
    indented = lines[0][0] in " \t"
    padding = "\n" * (first_line - 2) + "if True:\n" if indented else "\n" * (first_line - 1)
    tree = _syntax_tree(padding + "".join(lines), code.co_filename)[0]
    tree = tree.body[0] if indented and isinstance(tree, ast.If) else tree
    if isinstance(tree, ast.AsyncFunctionDef):
        raise KernelError("a kernel cannot be async", _span(code.co_filename, lines[tree.lineno - first_line], tree))
    if not isinstance(tree, ast.FunctionDef) or tree.name != code.co_name:
        raise KernelError(f"{code.co_filename} has changed since {code.co_name} was loaded", hint="Load it again.")

    evaluated = {name: value for name, value in function.__annotations__.items() if not isinstance(value, str)}
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    names = _captured(function, tree, postponed=len(evaluated) < len(function.__annotations__))
    return Source(
        tree, code.co_filename, first_line, lines, names, evaluated, defaults | (function.__kwdefaults__ or {})
    )


def _definitions(stmt: ast.stmt) -> dict[str, Any] | None:
    """What a statement beside the function defines, or None if it is not one of the few that are allowed there."""
    match stmt:
        case ast.Expr(ast.Constant()) | ast.ImportFrom("__future__"):
            return {}
        case ast.Import(aliases) if all(alias.name in _MODULES.values() for alias in aliases):
            return {alias.asname or alias.name: sys.modules[alias.name] for alias in aliases}
        case ast.ImportFrom(str(module), aliases, 0) if module in (*_MODULES.values(), "builtins"):
            public = {name for name in dir(sys.modules[module]) if not name.startswith("_")}
            if all(alias.name in public for alias in aliases):
                return {alias.asname or alias.name: getattr(sys.modules[module], alias.name) for alias in aliases}
        case ast.Assign(
            [ast.Tuple(targets) | ast.List(targets)],
            ast.Call(ast.Attribute(attr="sizes") | ast.Name("sizes"), [ast.Constant(str(words))], []),
        ) if all(isinstance(target, ast.Name) for target in targets):
            with suppress(ValueError):
                return dict(zip(map(ast.unparse, targets), sizes(words), strict=True))
        case ast.Assign([ast.Name(name)], value):
            with suppress(ValueError, TypeError, RecursionError):
                return {name: ast.literal_eval(value)}
    return None


def _options(source: Source) -> dict[str, bool]:
    options = {}
    for decorator in source.tree.decorator_list:
        match decorator.func if isinstance(decorator, ast.Call) else decorator:
            case ast.Attribute(attr="kernel") | ast.Name("kernel") if not getattr(decorator, "args", ()):
                pass
            case _:
                raise KernelError("the only decorator that ks.parse reads is @ks.kernel", source.span(decorator))
        for option in getattr(decorator, "keywords", ()):
            if option.arg not in _OPTIONS or not isinstance(getattr(option.value, "value", None), bool):
                raise KernelError("@ks.kernel takes fastmath= and auto=, each True or False", source.span(option))
            options[option.arg] = option.value.value
    return options


def source_from_text(text: str, names: Mapping[str, Any] | None = None) -> Source:
    """Read one function, and the imports, sizes and literal constants beside it, without running any of it."""
    if not isinstance(text, str):
        raise TypeError(f"ks.parse takes a kernel's text as a str, not a {type(text).__name__}")
    if len(text) > MAX_TEXT_LENGTH:
        raise KernelError(f"this text has {len(text):,} characters, and the limit is {MAX_TEXT_LENGTH:,}")
    text = textwrap.dedent(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    lines = text.split("\n")
    scope: dict[str, Any] = {alias: importlib.import_module(module) for alias, module in _MODULES.items()}
    scope.update(names or {})
    tree = None
    for stmt in _syntax_tree(text, _TEXT_FILE):
        if isinstance(stmt, ast.FunctionDef) and tree is None:
            tree = stmt
        elif (defined := _definitions(stmt)) is not None:
            scope.update(defined)
        else:
            raise KernelError(
                "ks.parse reads one function and does not run the text, so it cannot take this statement",
                _span(_TEXT_FILE, lines[stmt.lineno - 1], stmt),
                hint='Beside the function may stand `M, N = ks.sizes("M N")`, literal constants, and imports of '
                "kscript, numpy and math. Pass anything else through names=.",
            )
    if tree is None:
        raise KernelError("this text holds no function", hint="Start the kernel with `def name(...):`.")
    source = Source(tree, _TEXT_FILE, 1, lines, ChainMap(scope | _type_parameters(tree), vars(builtins)))
    return replace(source, options=_options(source))
