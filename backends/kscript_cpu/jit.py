"""Links object code into this process."""

import functools
import importlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from kscript.ir.limits import deep_recursion
from kscript.runtime import cache
from kscript.target import Target

_library_numbers = itertools.count()


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    linker = binding.create_lljit_compiler()
    # Never dispose of it: daemon threads and the pool's workers may still run its code while Python shuts down.
    linker._dispose = lambda: None
    return linker


class Library:
    """Machine code that stays loaded for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] = {}) -> None:
        from llvmlite import binding

        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with deep_recursion():
            self._tracker = builder.link(_linker(), f"kscript{next(_library_numbers)}")

    def __getitem__(self, name: str) -> int:
        address: int = self._tracker[name]
        return address


def load_for_good(
    name: str, exports: Iterable[str], imports: Mapping[str, int] = {}, optimize: bool = False
) -> Library:
    """The routines that `NAME.NAME_module` writes, from the cache if they are there. They are never unloaded."""
    key = "routines", name, Target()
    if entry := cache.read(key):
        (code,) = entry[1]
    else:
        from kscript_llvm.abi import Module
        from kscript_llvm.compile import object_code

        write = getattr(importlib.import_module(f"kscript_cpu.{name}"), f"{name}_module")
        code = object_code(Module(write(Target()).text()), Target(), optimize)
        cache.write(key, {}, [code])
    library = Library(code, exports, imports)
    library._tracker.detach()
    return library
