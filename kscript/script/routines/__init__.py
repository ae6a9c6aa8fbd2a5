"""Functions of numpy and math that are short loops, written in the kernel language. Python never runs this code.

A function that has the name of one of numpy's stands for it.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from kscript.script.routines import numeric, ordering, shapes

FUNCTIONS: list[Callable[..., Any]] = [
    function
    for module in (numeric, ordering, shapes)
    for function in vars(module).values()
    if isinstance(function, FunctionType)
]
ROUTINES: dict[object, Callable[..., Any]] = {
    **{vars(np)[function.__name__]: function for function in FUNCTIONS if function.__name__ in vars(np)},
    **{
        np.linalg.norm: numeric.norm,
        np.identity: shapes.eye,
        np.round: numeric.around,
        math.gcd: numeric.greatest_divisor,
        math.isqrt: numeric.isqrt,
    },
}
ARRAY_METHODS: dict[str, Callable[..., Any]] = {
    "clip": numeric.limit,
    "sort": ordering.sort_in_place,
    "argsort": ordering.argsort,
}
LIST_METHODS: dict[str, Callable[..., Any]] = {"sort": ordering.sort_in_place, "reverse": ordering.reverse}
