"""`Kernel`: what `@ks.kernel`, `ks.parse` and `ks.te.create_kernel` give.

Each part of the compiler is imported where it is first needed, so that `import kscript` stays light.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, overload

from kscript.errors import KernelError
from kscript.ir.limits import deep_recursion
from kscript.runtime.device import device_of
from kscript.runtime.interface import Interface
from kscript.script.source import Source, source_from_text, source_of
from kscript_cpu.callable import NativeCallable, native_calls, share_entry

if TYPE_CHECKING:
    from kscript.driver.compiled import Compiled
    from kscript.ir.nodes import Function


@native_calls
class Kernel(NativeCallable):
    """An immutable kernel. A call runs where its arrays are, scheduled automatically and compiled on first use."""

    def __init__(self, function: Function, source: Source | None = None) -> None:
        self._start(function.name, lambda: function, source)

    def _start(self, name: str, make_function: Callable[[], Function], source: Source | None) -> None:
        self.__name__ = name
        self.source = source
        self._function = functools.cache(make_function)
        self._interface: Interface | None = None
        self._digest = ""
        self._source_key: object = None  # under which the cache is yet to learn the interface and the digest
        self._py_func: Callable[..., Any] | None = None
        self._compiled: dict[str, Compiled] = {}
        self._repeat: Callable[[Sequence[Any]], Any] | None = None  # the quick way in, after a call on a GPU

    @classmethod
    def deferred(
        cls, make_function: Callable[[], Function], interface: Interface, digest: str = "", source: Source | None = None
    ) -> Kernel:
        """A kernel that can run cached or saved code without ever being parsed."""
        made = cls.__new__(cls)
        made._start(interface.name, make_function, source)
        made._interface, made._digest = interface, digest
        return made

    @property
    def function(self) -> Function:
        with deep_recursion():
            return self._function()

    @property
    def interface(self) -> Interface:
        if self._interface is None:
            from kscript.driver.signature import interface_of

            with deep_recursion():
                self._interface = interface_of(self.function)
        return self._interface

    @property
    def digest(self) -> str:
        """The hash of the IR, which is the kernel's name in the cache."""
        if not self._digest:
            from kscript.ir.equality import content_hash

            self._digest = content_hash(self.function)
            if self._source_key is not None:
                from kscript.runtime import cache

                cache.write(self._source_key, {"digest": self._digest, "interface": self.interface.to_json()})
        return self._digest

    @classmethod
    def from_function(cls, function: Function, auto: bool | None = None) -> Kernel:
        return Kernel(function if auto is None else replace(function, auto=auto))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Only the calls that the native entry does not take come here."""
        if self._repeat and not kwargs and (outcome := self._repeat(args)) is not NotImplemented:
            return outcome
        for value in (*args, *kwargs.values()):
            if hasattr(type(value), "__kscript_trace__"):  # inside @ks.function
                return type(value).__kscript_trace__(self, args, kwargs)
        device = device_of((*args, *kwargs.values()))
        compiled = self.for_device(device)
        try:
            return compiled(*args, **kwargs)
        finally:
            share_entry(compiled, self)
            if device != "cpu":
                self._repeat = getattr(compiled, "repeat", None)

    def for_call(self, device: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Callable[..., Any]:
        """What a call with these arguments runs on this device."""
        return self.for_device(device)

    def for_device(self, device: str) -> Compiled:
        """What calls with arrays on this device run."""
        if device not in self._compiled:
            from kscript.driver.backends import compiled_for
            from kscript.target import Target

            target = Target(device)
            self._compiled.setdefault(device, compiled_for(self, target))
        return self._compiled[device]

    @property
    def py_func(self) -> Callable[..., Any]:
        """The kernel's source, run by Python on numpy values."""
        from kscript.script.reference import python_function

        self._py_func = self._py_func or python_function(self.source or source_from_text(self.script()))
        return self._py_func

    def script(self) -> str:
        """Python that parses back to an equal kernel."""
        from kscript.ir.printer import script

        return script(self.function)

    def show(self) -> None:
        """Print the script, highlighted in a terminal or a notebook."""
        from kscript.driver.display import Code

        Code(self.script()).show()

    def _repr_html_(self) -> str:
        from kscript.driver.display import Code

        return Code(self.script())._repr_html_()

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
        return hash(tuple(parameter.name for parameter in self.interface.parameters))

    def __repr__(self) -> str:
        return f"<kernel {self.interface}>"

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        with deep_recursion():
            return _unpickle, (pickle.dumps(self.function),)


def _unpickle(data: bytes) -> Kernel:
    import pickle

    return Kernel(pickle.loads(data))


def _parsed(source: Source, fastmath: bool, auto: bool) -> Function:
    from kscript.lower.arguments import check_sizes_are_determined
    from kscript.script import parser

    try:
        function = parser.parse(source, fastmath, auto)
    except KernelError as error:
        raise error.with_traceback(None) from None  # The parser's frames would bury the message.
    check_sizes_are_determined(function, source.span(source.tree))
    return function


def from_source(source: Source, fastmath: bool = False, auto: bool = True) -> Kernel:
    """A source that the cache knows to be valid is parsed only when its IR is needed."""
    if source.untyped:
        from kscript.driver.inferred import InferredKernel

        return InferredKernel(source, fastmath, auto)
    from kscript.driver.closure import close
    from kscript.runtime import cache

    if closed := close(source):
        key = "source", closed.key, fastmath, auto
        make_function = functools.partial(_parsed, closed.source, fastmath, auto)
        if entry := cache.read(key):
            return Kernel.deferred(
                make_function, Interface.from_json(entry[0]["interface"]), entry[0]["digest"], source
            )
        with suppress(KernelError):  # The whole scope gives better hints, and has the names in quoted annotations.
            made = Kernel(make_function(), source)
            made._source_key = key
            return made
    return Kernel(_parsed(source, fastmath, auto), source)


@overload
def kernel(function: Callable[..., Any], /, *, fastmath: bool = False, auto: bool = True) -> Kernel: ...
@overload
def kernel(*, fastmath: bool = False, auto: bool = True) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(function: Callable[..., Any] | None = None, /, *, fastmath: bool = False, auto: bool = True) -> Any:
    """Make a kernel of a function. `fastmath` lets floats be rearranged; without `auto` its loops run as written."""
    if function is None:
        return functools.partial(kernel, fastmath=fastmath, auto=auto)
    made = from_source(source_of(function), bool(fastmath), bool(auto))
    return functools.update_wrapper(made, function, updated=())


def parse(text: str, names: Mapping[str, Any] | None = None) -> Kernel:
    """Read one function without running the text. It may use `ks`, `np`, `math` and whatever `names` holds."""
    source = source_from_text(text, names)
    return from_source(source, **source.options)


def create_kernel(tensors: Sequence[Any], name: str = "kernel") -> Kernel:
    """The kernel whose parameters are `tensors`: placeholders for its inputs, then the computed outputs."""
    from kscript.lower.arguments import check_sizes_are_determined
    from kscript.te.function import to_function

    function = to_function(tensors, name)
    check_sizes_are_determined(function)
    return Kernel(function)
