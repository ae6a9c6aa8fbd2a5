"""Each contender's ways to run a workload. The fastest of them counts."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness import installed


@dataclass
class Form:
    """`call` is what gets timed. It returns the output, or else leaves it in `output`."""

    call: Callable
    output: object = None

    def result(self):
        returned = self.call()
        return np.from_dlpack(returned if self.output is None else self.output)


def _form(function, case, arguments, empty_like=np.empty_like, returns=False):
    *inputs, like = arguments
    if returns:
        return Form(functools.partial(function, *inputs))
    if not case.allocates:
        output = empty_like(like)
        return Form(functools.partial(function, *inputs, output), output)

    def allocate_and_call():
        output = empty_like(like)
        function(*inputs, output)
        return output

    return Form(allocate_and_call)


def _returns(function, arguments):
    return len(inspect.signature(function).parameters) < len(arguments)


def kscript_forms(case, arguments):
    return [_form(case.kernel, case, arguments)]


def numpy_forms(case, arguments):
    return [_form(case.numpy, case, arguments, returns=_returns(case.numpy, arguments))]


def numba_forms(case, arguments):
    from numba_loops import compile_loops

    return [_form(compile_loops(case, parallel), case, arguments) for parallel in {False, not case.serial}]


def torch_forms(case, arguments, compiled=False):
    import torch

    function = functools.partial(case.torch, torch)
    returns = _returns(function, arguments)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, dynamic=False)
    return [_form(function, case, [*map(torch.from_numpy, arguments)], torch.empty_like, returns)]


def tvm_forms(case, arguments):
    import by_tvm

    return [Form(*prepared) for prepared in by_tvm.prepare(case.name, arguments)]


def halide_forms(case, arguments):
    import by_halide

    return [Form(*prepared) for prepared in by_halide.prepare(case.name, arguments)]


FORMS = {
    "kscript": kscript_forms,
    "numpy": numpy_forms,
    "numba": numba_forms,
    "torch": torch_forms,
    "torch.compile": functools.partial(torch_forms, compiled=True),
    "tvm": tvm_forms,
    "halide": halide_forms,
}
INSTALLED = [name for name in FORMS if name != "kscript" and installed(name)]
