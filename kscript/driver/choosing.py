"""Callables that look at their arguments in Python once for each mix of types."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kscript.ir.dtypes import DTYPES
from kscript.ir.limits import deep_recursion
from kscript.runtime.dlpack import describing_function
from kscript.script.containers import Container
from kscript_cpu.callable import NativeCallable
from kscript_cpu.selector import Selector, is_constant


def _class_tells_type(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.isnative and value.dtype.name in DTYPES
    if describing_function(type(value)):
        return True
    if isinstance(value, Container):
        return value.declared is not None
    if isinstance(value, tuple):
        return all(map(_class_tells_type, value))
    return is_constant(value) or isinstance(value, (int, float, np.generic))


class Choosing(NativeCallable):
    _selector: Selector | None = None

    def _remember(self, args: Sequence[Any], kwargs: Mapping[str, Any], callee: Callable[..., Any]) -> None:
        """Have the native entry send later calls with arguments of these types to `callee`, if it can tell them."""
        values = (*args, *kwargs.values())
        if all(map(_class_tells_type, values)):
            with deep_recursion():
                self._selector = self._selector or Selector(self)
                self._selector.add(values, tuple(kwargs), callee)
