"""A kernel language with proved schedules, compiled through LLVM."""

import importlib as _importlib
import typing as _typing

from kscript.driver.kernel import Kernel, kernel, parse
from kscript.errors import DeviceError, Error, FormatError, KernelError, ScheduleError
from kscript.script import elementwise as _elementwise
from kscript.script import functions as _functions
from kscript.script.annotations import (
    Buffer,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    sizes,
    uint8,
    uint16,
    uint32,
    uint64,
)
from kscript.script.elementwise import *  # noqa: F403
from kscript.script.functions import *  # noqa: F403

__version__ = "0.1.0"

# These are imported on first use. The block below repeats them for editors and type checkers.
_LAZY = {
    "Array": "runtime.arrays",
    "Compiled": "driver.compiled",
    "Event": "runtime.queues",
    "Queue": "runtime.queues",
    "Graph": "graph.graph",
    "Dict": "driver.containers",
    "List": "driver.containers",
    "Schedule": "driver.schedule",
    "Target": "target",
    "Trace": "driver.schedule",
    "array": "runtime.arrays",
    "auto_schedule": "driver.schedule",
    "benchmark": "driver.benchmark",
    "build": "driver.build",
    "clear_tuning": "tune.sharing",
    "copy": "runtime.arrays",
    "empty": "runtime.arrays",
    "export_tuning": "tune.sharing",
    "from_onnx": "onnx",
    "function": "graph.function",
    "get_num_threads": "driver.threads",
    "import_tuning": "tune.sharing",
    "load": "driver.saved",
    "lower": "driver.build",
    "machine_limits": "driver.limits",
    "plot_roofline": "driver.plots",
    "set_num_threads": "driver.threads",
    "tune": "tune.api",
    "tuning_records": "tune.sharing",
}
_SUBPACKAGES = ("te", "testing")

if _typing.TYPE_CHECKING:
    from kscript import te as te
    from kscript import testing as testing
    from kscript.driver.benchmark import benchmark as benchmark
    from kscript.driver.build import build as build
    from kscript.driver.build import lower as lower
    from kscript.driver.compiled import Compiled as Compiled
    from kscript.driver.containers import Dict as Dict
    from kscript.driver.containers import List as List
    from kscript.driver.limits import machine_limits as machine_limits
    from kscript.driver.plots import plot_roofline as plot_roofline
    from kscript.driver.saved import load as load
    from kscript.driver.schedule import Schedule as Schedule
    from kscript.driver.schedule import Trace as Trace
    from kscript.driver.schedule import auto_schedule as auto_schedule
    from kscript.driver.threads import get_num_threads as get_num_threads
    from kscript.driver.threads import set_num_threads as set_num_threads
    from kscript.graph.function import function as function
    from kscript.graph.graph import Graph as Graph
    from kscript.onnx import from_onnx as from_onnx
    from kscript.runtime.arrays import Array as Array
    from kscript.runtime.arrays import array as array
    from kscript.runtime.arrays import copy as copy
    from kscript.runtime.arrays import empty as empty
    from kscript.runtime.queues import Event as Event
    from kscript.runtime.queues import Queue as Queue
    from kscript.target import Target as Target
    from kscript.tune.api import tune as tune
    from kscript.tune.sharing import clear_tuning as clear_tuning
    from kscript.tune.sharing import export_tuning as export_tuning
    from kscript.tune.sharing import import_tuning as import_tuning
    from kscript.tune.sharing import tuning_records as tuning_records

__all__ = [
    "Buffer", "DeviceError", "Error", "FormatError", "Kernel", "KernelError", "ScheduleError", "bfloat16", "bool_",
    "float16", "float32", "float64", "int8", "int16", "int32", "int64", "kernel", "parse", "sizes", "uint8", "uint16",
    "uint32", "uint64",
]  # fmt: skip
_LIKE_BUILTINS = ("abs", "max", "min", "pow")  # which `from kscript import *` must not replace
__all__ += [name for name in (*_elementwise.__all__, *_functions.__all__, *_LAZY) if name not in _LIKE_BUILTINS]

# A package's first import binds its name here, where it would hide the function of that name.
for _name in ("lower", "tune"):
    _importlib.import_module(f"kscript.{_name}")
    del globals()[_name]


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBPACKAGES:
        return _importlib.import_module(f"kscript.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module 'kscript' has no attribute {name!r}", name=name)
    globals()[name] = getattr(_importlib.import_module(f"kscript.{_LAZY[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_LIKE_BUILTINS, *_SUBPACKAGES]
