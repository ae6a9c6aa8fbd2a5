"""What to say about Python that a kernel cannot hold, and what to write instead."""

import ast
from collections.abc import Iterable

from kscript.errors import KernelError

_LOOP_INSTEAD = "Write a for loop that fills an array, appends to a list or updates a local."
_HELPER_INSTEAD = "Define it outside the kernel, with def and @ks.inline."
_IMPORT_INSTEAD = "Import it outside the kernel."
_OUTER_INSTEAD = "Outer names are constants. Return the value, or write it into an array."

_UNSUPPORTED: dict[type[ast.AST], tuple[str, str]] = {
    **dict.fromkeys((ast.SetComp, ast.DictComp), ("a set or dict comprehension", _LOOP_INSTEAD)),
    **dict.fromkeys((ast.Import, ast.ImportFrom), ("an import", _IMPORT_INSTEAD)),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef), ("a nested function", _HELPER_INSTEAD)),
    **dict.fromkeys((ast.Yield, ast.YieldFrom), ("yield", "Write the values into an array.")),
    **dict.fromkeys((ast.Try, ast.TryStar), ("try", "Test the condition with `if` beforehand.")),
    ast.GeneratorExp: ("a generator", _LOOP_INSTEAD),
    ast.Lambda: ("a lambda", _HELPER_INSTEAD),
    ast.ClassDef: ("a class", "Keep its fields in locals or arrays."),
    ast.Set: ("a set", "Use a tuple, a ks.Dict or an array of bools."),
    ast.Global: ("global", _OUTER_INSTEAD),
    ast.Nonlocal: ("nonlocal", _OUTER_INSTEAD),
    ast.Delete: (
        "del, except on an item of a list or a dict",
        "Leave it out: temporaries are freed after their last use.",
    ),
    ast.Match: ("match", "Write if and elif."),
    ast.NamedExpr: ("`:=`", "Assign in a statement of its own."),
    ast.JoinedStr: ("an f-string", "Use a plain string."),
    ast.Starred: ("`*` in this place", "Name each element."),
}

_FROM_TVM = {
    "prim_func": "ks.kernel",
    "sblock": "ks.block",
    "sblock_alloc_buffer": "ks.alloc_buffer",
    "decl_buffer": "ks.alloc_buffer",
    "serial": "range",
    "S": "ks.axis.spatial",
    "R": "ks.axis.reduce",
    "Cast": "ks.cast(value, dtype)",
    "Select": "ks.if_then_else",
    "bool": "ks.bool_",
    "fabs": "ks.abs",
    "round": "np.rint",
    "Div": "a // b, or int(a / b) if a may be negative",
    "truncmod": "a % b, or a - b * int(a / b) if a may be negative",
    "floordiv": "a // b",
    "floormod": "a % b",
    "match_buffer": "the buffer's type as the parameter's annotation",
    "handle": "the buffer's type, such as ks.float32[M, N]",
    "func_attr": "nothing: leave the line out",
    "sblock_attr": "nothing: leave the line out",
}


def unsupported(node: ast.AST) -> KernelError:
    what, hint = _UNSUPPORTED.get(type(node), ("this kind of Python", "Use loops, if, assignments and arithmetic."))
    return KernelError(f"a kernel cannot hold {what}", hint=hint)


def _suggestion(word: str, choices: Iterable[str]) -> str:
    import difflib

    close = difflib.get_close_matches(word[:100], [choice for choice in choices if not choice.startswith("_")], 1, 0.7)
    return f"Did you mean {close[0]}?" if close else ""


def unknown_name(name: str, choices: Iterable[str], in_signature: bool) -> KernelError:
    as_size = f'If it is a size, declare it first: ({name},) = ks.sizes("{name}").' if in_signature else ""
    return KernelError(f"the name {name} is not defined", hint=as_size or _suggestion(name, choices))


def unknown_attribute(owner: str, name: str, choices: Iterable[str]) -> KernelError:
    hint = f"For TVM's {name}, write {_FROM_TVM[name]}." if name in _FROM_TVM else _suggestion(name, choices)
    return KernelError(f"{owner} has no attribute {name} that a kernel can use", hint=hint)
