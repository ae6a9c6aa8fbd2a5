"""Gives numba a kernel's own loops: `prange` on the outer ones, `fastmath`, and literals of the kernel's float type."""

import ast
import copy
import inspect
import math
import textwrap

import numba
import numpy as np

from kscript.ir.dtypes import DTYPES
from kscript.ir.nodes import Var


def _expression(text):
    return ast.parse(text, mode="eval").body


class _ToNumba(ast.NodeTransformer):
    def __init__(self, float_type):
        self.float_type = float_type

    def _typed(self, node):
        return _expression(f"np.{self.float_type}({ast.unparse(node)})")

    def visit_Constant(self, node):
        return self._typed(node) if isinstance(node.value, float) else node

    def visit_Attribute(self, node):
        module, _, name = ast.unparse(node).partition(".")
        if module != "ks":
            return self._typed(node) if name == "inf" else self.generic_visit(node)
        return _expression("prange" if name == "parallel" else f"{'np' if name in DTYPES else 'math'}.{name}")

    def visit_For(self, node):
        if ast.unparse(node.iter.func) == "ks.grid":
            body = node.body
            for target, extent in reversed(list(zip(node.target.elts, node.iter.args, strict=True))):
                body = [ast.For(target, _expression(f"range({ast.unparse(extent)})"), body, [], lineno=0)]
            (node,) = body
        return self.generic_visit(node)


def _size_bindings(case):
    places = {
        extent.name: f"{buffer.name}.shape[{axis}]"
        for buffer in case.buffers
        for axis, extent in enumerate(buffer.shape)
        if isinstance(extent, Var)
    }
    return ast.parse("\n".join(f"{size} = {place}" for size, place in places.items())).body


def compile_loops(case, parallel):
    if case.numba:
        (tree,) = ast.parse(textwrap.dedent(inspect.getsource(case.numba))).body
        names = case.numba.__globals__ | inspect.getclosurevars(case.numba).nonlocals
    else:
        tree, names = copy.deepcopy(case.kernel.source.tree), dict(case.kernel.source.names)
    float_type = next((buffer.dtype.name for buffer in case.buffers if buffer.dtype.is_float), "float64")
    tree.decorator_list, tree.args.args = [], [ast.arg(param.arg) for param in tree.args.args]
    tree = _ToNumba(float_type).visit(tree)
    if "prange" not in ast.unparse(tree):
        for loop in (stmt for stmt in tree.body if isinstance(stmt, ast.For)):
            loop.iter.func = _expression("prange")
    tree.body[:0] = _size_bindings(case)
    names |= {"math": math, "np": np, "prange": numba.prange}
    exec(ast.unparse(tree), names)
    return numba.njit(names[tree.name], parallel=parallel, fastmath=True, error_model="numpy")
