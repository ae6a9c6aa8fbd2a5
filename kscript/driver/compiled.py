"""`Compiled`: a kernel built for a target. A subclass for each back end generates, loads and calls its variants."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from kscript.driver import records
from kscript.driver.backends import compiled_for, portable
from kscript.driver.kernel import Kernel
from kscript.ir.limits import deep_recursion
from kscript.runtime import cache
from kscript.runtime.arguments import Aliases, Array, Layout, overlap_error
from kscript.runtime.files import FilePath, replace_file
from kscript.runtime.interface import Binary
from kscript.target import Target, as_target
from kscript_cpu.callable import NativeCallable

if TYPE_CHECKING:
    from kscript.ir.nodes import Buffer, Function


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


Variants: TypeAlias = dict[Arrangement, list[Variant]]


def variants_to_json(variants: Variants) -> tuple[list[dict[str, Any]], list[bytes]]:
    """A description of each variant, and the code of each."""
    pairs = [(arrangement, variant) for arrangement, group in variants.items() for variant in group]
    descriptions = [
        arrangement._asdict() | {"size_class": variant.size_class, "details": variant.binary.details}
        for arrangement, variant in pairs
    ]
    return descriptions, [variant.binary.code for _, variant in pairs]


def variants_from_json(descriptions: Sequence[Mapping[str, Any]], codes: Sequence[bytes]) -> Variants:
    variants: Variants = {}
    for item, code in zip(descriptions, codes, strict=True):
        layouts = tuple(steps and tuple(steps) for steps in item["layouts"])
        group = variants.setdefault(Arrangement(layouts, tuple(map(tuple, item["aliases"]))), [])
        group.append(Variant(item["size_class"], Binary(code, item["details"])))
    return variants


class Compiled(NativeCallable):
    """A callable that compiles one variant for each arrangement of arguments and class of sizes, on first need.

    `built` is the kernel that it builds, and `kernel` is that one as it was written, before any schedule. It uses
    the tuning records of `tuned_as`.
    """

    def __init__(self, built: Kernel, target: Target, original: Kernel | None = None) -> None:
        self.built = self.tuned_as = built
        self.kernel = built if original is None else original
        self.target = target
        self.interface = self.kernel.interface
        self.__name__ = self.interface.name
        self._variants: Variants = {}
        self._needs_copy: set[tuple[Arrangement, Hashable]] = set()
        self._records: dict[Arrangement, tuple[records.Record, ...]] = {}
        records.subscribe(self)

    # What a back end provides

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _generate(self, scheduled: Function, may_alias: frozenset[Buffer]) -> Binary:
        raise NotImplementedError

    def _source(self, scheduled: Function, kind: str) -> str:
        raise NotImplementedError

    def _forget_calls(self) -> None:
        """Send no call straight to the variant that an earlier one ran."""
        raise NotImplementedError

    # What it can use

    def arrangement_of(self, arrays: Sequence[Array], aliases: Aliases) -> Arrangement:
        """That of the variant which serves a call with these arrays from the host."""
        return Arrangement(self.dense.layouts, aliases)

    @property
    def dense(self) -> Arrangement:
        return Arrangement((None,) * len(self.interface.parameters))

    def known_variants(self, arrangement: Arrangement) -> Sequence[Variant]:
        """Those that need no compiling."""
        if arrangement not in self._variants:
            self._variants.setdefault(arrangement, self._cached(arrangement))
        return self._variants[arrangement]

    def records_for(self, arrangement: Arrangement) -> tuple[records.Record, ...]:
        if arrangement not in self._records:
            self._records.setdefault(arrangement, records.improvements(self.tuned_as, self.target, arrangement))
        return self._records[arrangement]

    def review_records(self) -> None:
        """Drop the variants whose tuning records have changed."""
        with deep_recursion():
            for arrangement, known in self._records.copy().items():
                current = records.improvements(self.tuned_as, self.target, arrangement)
                if current != known:
                    self._records[arrangement] = current
                    self._variants[arrangement] = self._cached(arrangement)
                    self._forget_calls()

    def _cache_key(self, arrangement: Arrangement) -> object:
        tuned = [(record.sizes, record.trace) for record in self.records_for(arrangement)]
        return "code", self.built.digest, self.kernel.digest, self.target, arrangement, tuned

    def _cached(self, arrangement: Arrangement) -> list[Variant]:
        entry = cache.read(self._cache_key(arrangement))
        return variants_from_json(entry[0]["variants"], entry[1])[arrangement] if entry else []

    def _store(self, arrangement: Arrangement, variant: Variant) -> None:
        self._variants[arrangement].append(variant)
        group = {each.size_class: each for each in (*self._cached(arrangement), *self._variants[arrangement])}
        descriptions, codes = variants_to_json({arrangement: list(group.values())})
        cache.write(self._cache_key(arrangement), {"variants": descriptions}, codes)

    def adopt(self, variants: Variants) -> None:
        """Take code that this very compiler made for this kernel and target."""
        self._variants.update(variants)

    def variant_for(self, arrangement: Arrangement, arrays: Sequence[Array]) -> Variant | None:
        """Check the arrays' shapes, and find or compile their variant. None asks for copies of the aliased inputs."""
        from kscript.driver.signature import bind_sizes
        from kscript.driver.variants import size_class_of

        with deep_recursion():
            function, tuned = self.arranged(arrangement), self.records_for(arrangement)
            size_class = size_class_of(function, self.target, bind_sizes(function, arrays), tuned)
            return self._variant(arrangement, function, size_class)

    def arranged(self, arrangement: Arrangement) -> Function:
        """The kernel that is scheduled for such calls."""
        from kscript.driver.variants import with_layouts

        return with_layouts(self._function_for(arrangement.aliases), arrangement.layouts)

    def _function_for(self, aliases: Aliases) -> Function:
        from kscript.driver.variants import unsafe_aliases

        for pair in unsafe_aliases(self.kernel.function, aliases):
            from kscript.driver.in_place import merged

            if function := merged(self.kernel, aliases):
                return function
            raise overlap_error(self.interface, *pair, "are the same array, but this kernel cannot work in place")
        return self.function

    def _variant(self, arrangement: Arrangement, function: Function, size_class: Hashable) -> Variant | None:
        from kscript.driver.variants import scheduled_for

        for variant in self.known_variants(arrangement):
            if variant.size_class == repr(size_class):
                return variant
        if (arrangement, size_class) in self._needs_copy:
            return None
        binary = self.generate(scheduled_for(function, self.target, size_class), arrangement.aliases)
        if binary is None:
            self._needs_copy.add((arrangement, size_class))
            return None
        variant = Variant(repr(size_class), binary)
        self._store(arrangement, variant)
        return variant

    def generate(self, scheduled: Function, aliases: Aliases) -> Binary | None:
        """None if this schedule cannot work in place."""
        from kscript.driver.variants import buffer_at, forget_old_analyses, unsafe_aliases

        forget_old_analyses()
        if unsafe_aliases(scheduled, aliases):
            return None
        return self._generate(scheduled, frozenset(buffer_at(scheduled, at) for pair in aliases for at in pair))

    def _large_class(self) -> Hashable:
        from kscript.driver.variants import size_class_of

        return size_class_of(self.function, self.target, {}, self.records_for(self.dense))

    def dense_classes(self) -> Sequence[Hashable]:
        from kscript.driver.variants import size_classes

        return size_classes(self.function, self.target, self.records_for(self.dense))

    def prepare(self) -> None:
        """Compile for large, dense arguments, unless there is code for dense ones already."""
        if not self.known_variants(self.dense):
            with deep_recursion():
                self._variant(self.dense, self.function, self._large_class())

    def compile_every_size(self) -> Variants:
        """All the code so far, with that for dense arguments of any size."""
        from kscript.ir.nodes import Buffer
        from kscript.ir.traverse import variables

        is_fixed = all(isinstance(x.value, Buffer) and not variables(*x.value.shape) for x in self.function.params)
        with deep_recursion():
            for size_class in () if is_fixed and self.known_variants(self.dense) else self.dense_classes():
                self._variant(self.dense, self.function, size_class)
            return {arrangement: list(group) for arrangement, group in self._variants.copy().items()}

    # What users see

    @property
    def function(self) -> Function:
        return self.built.function

    def source(self, kind: str = "llvm") -> str:
        """The code for large, dense arguments: "lowered", "llvm", and "asm" or "ptx"."""
        from kscript.driver.variants import scheduled_for

        with deep_recursion():
            return self._source(scheduled_for(self.function, self.target, self._large_class()), kind)

    def variants(self) -> list[Compiled]:
        """The schedule of each class of sizes, as a callable that uses it at every size."""
        from kscript.driver.variants import scheduled_for

        function, target = self.function, self.target
        if not function.auto:
            return [self]
        with deep_recursion():
            schedules = [scheduled_for(function, target, key, exclusive=False) for key in self.dense_classes()]
        return [type(self)(Kernel.from_function(each, auto=False), target, self.kernel) for each in schedules]

    def to_bytes(self) -> bytes:
        """A saved kernel, as a part of a larger file."""
        from kscript.driver.saved import to_bytes

        return to_bytes(self)

    def save(self, path: FilePath) -> None:
        """Write one self-contained file for `ks.load`. If that fails, an older file stays as it was."""
        from kscript.driver.saved import to_bytes

        replace_file(path, [to_bytes(self, with_routines=True)])

    def export_c(self, folder: FilePath) -> tuple[Path, Path]:
        """Write an object file and a header for a C program, and give their paths."""
        raise ValueError(f"export_c takes code for the CPU, but this is built for {self.target.kind!r}")

    def __repr__(self) -> str:
        return f"<{self.interface} compiled for {self.target.kind}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """What is built for this machine is built for the one that unpickles it."""
        return _unpickle, (self.built, portable(self.target), self.kernel)


def _unpickle(built: Kernel, target: str | Target, original: Kernel) -> Compiled:
    return compiled_for(built, as_target(target), original)
