"""`Compiled`: a kernel built for a target. A subclass for each back end generates, loads and calls its variants."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kscript.driver.kernel import Kernel
from kscript.ir.limits import deep_recursion
from kscript.runtime.arguments import Aliases, Array, Layout, overlap_error
from kscript.runtime.interface import Binary, Interface
from kscript.target import Target
from kscript_cpu.callable import NativeCallable

if TYPE_CHECKING:
    from kscript.ir.nodes import Buffer, Function, Var


class Arrangement(NamedTuple):
    """How a call's arrays lie in memory, with a layout for each parameter."""

    layouts: tuple[Layout, ...]
    aliases: Aliases = ()


class Variant:
    """Code for one arrangement and one class of sizes. The back end keeps what it loads from it in `loaded`."""

    def __init__(self, size_class: str, binary: Binary) -> None:
        self.size_class = size_class
        self.binary = binary
        self.loaded: Any = None


class Compiled(NativeCallable):
    """A callable that compiles one variant for each arrangement of arguments and class of sizes, on first need.

    `function` is what it builds, and `kernel` is the kernel as it was written, before any schedule.
    """

    def __init__(
        self, built: Kernel, target: Target, original: Kernel | None = None, interface: Interface | None = None
    ) -> None:
        self._built = built
        self.kernel = built if original is None else original
        self.target = target
        if interface is None:
            from kscript.driver.signature import interface_of

            with deep_recursion():
                interface = interface_of(self.kernel.function)
        self.interface = interface
        self.__name__ = interface.name
        self._variants: dict[Arrangement, list[Variant]] = {}
        self._needs_copy: set[tuple[Arrangement, str]] = set()

    # What a back end provides

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _generate(self, scheduled: Function, may_alias: frozenset[Buffer]) -> Binary:
        raise NotImplementedError

    def _source(self, scheduled: Function, kind: str) -> str:
        raise NotImplementedError

    # What it can use

    @property
    def dense(self) -> Arrangement:
        return Arrangement((None,) * len(self.interface.parameters))

    def known_variants(self, arrangement: Arrangement) -> Sequence[Variant]:
        """Those that need no compiling."""
        return self._variants.setdefault(arrangement, [])

    def variant_for(self, arrangement: Arrangement, arrays: Sequence[Array]) -> Variant | None:
        """Check the arrays' shapes, and find or compile their variant. None asks for copies of the aliased inputs."""
        from kscript.driver.signature import bind_sizes

        with deep_recursion():
            return self._variant(arrangement, bind_sizes(self.function, arrays))

    def _variant(self, arrangement: Arrangement, sizes: Mapping[Var, int]) -> Variant | None:
        from kscript.driver import variants

        function = variants.with_layouts(self.function, arrangement.layouts)
        size_class = variants.size_class_of(function, self.target, sizes)
        for variant in self.known_variants(arrangement):
            if variant.size_class == size_class:
                return variant
        if (arrangement, size_class) in self._needs_copy:
            return None
        for pair in variants.unsafe_aliases(self.kernel.function, arrangement.aliases):
            raise overlap_error(self.interface, *pair, "are the same array, but this kernel cannot work in place")
        scheduled = variants.scheduled_for(function, self.target, sizes)
        if variants.unsafe_aliases(scheduled, arrangement.aliases):
            self._needs_copy.add((arrangement, size_class))
            return None
        may_alias = frozenset(variants.buffer_at(scheduled, at) for pair in arrangement.aliases for at in pair)
        variant = Variant(size_class, self._generate(scheduled, may_alias))
        self._variants[arrangement].append(variant)
        return variant

    def prepare(self) -> None:
        """Compile for large, dense arguments, unless there is code for dense ones already."""
        with deep_recursion():
            if not self.known_variants(self.dense):
                self._variant(self.dense, {})

    # What users see

    @property
    def function(self) -> Function:
        return self._built.function

    def source(self, kind: str = "llvm") -> str:
        """The code for large, dense arguments: "lowered", "llvm", and "asm" or "ptx"."""
        from kscript.driver.variants import scheduled_for

        with deep_recursion():
            return self._source(scheduled_for(self.function, self.target, {}), kind)

    def variants(self) -> list[Compiled]:
        """The schedule of each class of sizes, as a callable that uses it at every size."""
        from kscript.driver.variants import every_schedule

        if not self.function.auto:
            return [self]
        with deep_recursion():
            kernels = [Kernel.from_function(each, auto=False) for each in every_schedule(self.function, self.target)]
        return [type(self)(each, self.target, self.kernel, self.interface) for each in kernels]

    def __repr__(self) -> str:
        names = ", ".join(parameter.name for parameter in self.interface.parameters)
        return f"<{self.__name__}({names}) compiled for {self.target.kind}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._built, self.target, self.kernel, self.interface)
