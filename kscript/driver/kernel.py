"""`Kernel`: what `@ks.kernel`, `ks.parse` and `ks.te.create_kernel` give.

Each part of the compiler is imported where it is first needed, so that `import kscript` stays light.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from kscript.ir.limits import deep_recursion
from kscript.runtime.device import device_of
from kscript.script.source import Source, source_from_text, source_of
from kscript_cpu.callable import NativeCallable, native_calls, share_entry

if TYPE_CHECKING:
    from kscript.driver.compiled import Compiled
    from kscript.ir.nodes import Function


@native_calls
class Kernel(NativeCallable):
    """An immutable kernel. Calling it runs it where its arrays are, scheduled automatically and compiled on first use."""

    def __init__(self, function: Function, source: Source | None = None) -> None:
        self.function = function
        self.source = source
        self.__name__ = function.name
        self._compiled: dict[str, Compiled] = {}

    @classmethod
    def from_function(cls, function: Function, auto: bool | None = None) -> Kernel:
        return Kernel(function if auto is None else replace(function, auto=auto))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Only the calls that the native entry does not take come here."""
        device = device_of((*args, *kwargs.values()))
        compiled = self.for_device(device)
        try:
            return compiled(*args, **kwargs)
        finally:
            if device == "cpu":
                share_entry(compiled, self)

    def for_device(self, device: str) -> Compiled:
        """What calls with arrays on this device run."""
        if device not in self._compiled:
            from kscript.driver.backends import compiled_class
            from kscript.target import Target

            target = Target(device)
            self._compiled.setdefault(device, compiled_class(device)(self, target))
        return self._compiled[device]

    @functools.cached_property
    def py_func(self) -> Callable[..., Any]:
        """The kernel's source, run by Python on numpy values."""
        from kscript.script.reference import python_function

        return python_function(self.source or source_from_text(self.script()))

    def script(self) -> str:
        """Python that parses back to an equal kernel."""
        from kscript.ir.printer import script

        return script(self.function)

    def specialize(self, /, **sizes: int) -> Kernel:
        """This kernel with some of its sizes fixed: `matmul.specialize(M=64)`."""
        from kscript.analysis.rewrite import with_sizes
        from kscript.lower.arguments import solve_sizes

        known = {solution.size.name: solution.size for solution in solve_sizes(self.function)}
        for name, value in sizes.items():
            if name not in known:
                raise ValueError(f"{self.__name__} has no size {name}; its sizes are: {', '.join(known) or 'none'}")
            if not hasattr(value, "__index__") or isinstance(value, bool):
                raise TypeError(f"the size {name} must be an integer, not {value!r}")
            if not 0 <= value < 1 << 63:
                raise ValueError(f"the size {name} must be from 0 to 2**63 - 1, not {value}")
        with deep_recursion():
            return Kernel(with_sizes(self.function, {known[name]: operator.index(sizes[name]) for name in sizes}))

    def __eq__(self, other: object) -> bool:
        from kscript.ir.equality import equal

        return equal(self.function, other.function) if isinstance(other, Kernel) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(param.name for param in self.function.params))

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}({', '.join(param.name for param in self.function.params)})>"

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        with deep_recursion():
            return _unpickle, (pickle.dumps(self.function),)


def _unpickle(data: bytes) -> Kernel:
    import pickle

    return Kernel(pickle.loads(data))


def _from_source(source: Source, fastmath: bool = False, auto: bool = True) -> Kernel:
    from kscript.lower.arguments import check_sizes_are_determined
    from kscript.script import parser

    function = parser.parse(source, fastmath, auto)
    check_sizes_are_determined(function, source.span(source.tree))
    return Kernel(function, source)


@overload
def kernel(function: Callable[..., Any], /, *, fastmath: bool = False, auto: bool = True) -> Kernel: ...
@overload
def kernel(*, fastmath: bool = False, auto: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, fastmath: bool = False, auto: bool = True) -> Any:
    """Make a kernel of a function. `fastmath` lets floats be rearranged; without `auto` its loops run as written."""
    if function is None:
        return functools.partial(kernel, fastmath=fastmath, auto=auto)
    made = _from_source(source_of(function), bool(fastmath), bool(auto))
    return functools.update_wrapper(made, function, updated=())


def parse(text: str, names: Mapping[str, Any] | None = None) -> Kernel:
    """Read one function without running the text. It may use `ks`, `np`, `math` and whatever `names` holds."""
    source = source_from_text(text, names)
    return _from_source(source, **source.options)


def create_kernel(tensors: Sequence[Any], name: str = "kernel") -> Kernel:
    """The kernel whose parameters are `tensors`: placeholders for its inputs, then the computed outputs."""
    from kscript.lower.arguments import check_sizes_are_determined
    from kscript.te.function import to_function

    function = to_function(tensors, name)
    check_sizes_are_determined(function)
    return Kernel(function)
