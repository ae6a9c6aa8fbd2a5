"""Links object code into this process."""

import functools
import importlib
import itertools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from llvmlite import binding

from kscript.ir.limits import deep_recursion
from kscript.runtime import cache
from kscript.target import Target

# A linker keeps some kilobytes for each library that it ever had, so it is retired, and goes with its last library.
_LIBRARIES_PER_LINKER = 32
_OPTIMIZED = ("entry", "replay")  # The others spend little time in their own code.

known_routines: dict[str, bytes] = {}  # for this machine, by name
_library_numbers = itertools.count()
_unused: list[tuple[Any, Any]] = []
_for_good: list["Library"] = []


@functools.lru_cache(1)
def _linker(generation: int) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()


class Library:
    """Machine code that stays loaded for as long as this object lives."""

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] = {}) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with deep_recursion():
            while _unused:
                tracker, linker = _unused.pop()
                tracker.close()
            number = next(_library_numbers)
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"kscript{number}")
        # Code is unloaded by a later load: never in the middle of a garbage collection, and never while Python shuts
        # down, when daemon threads and the pool's workers may still run it.
        weakref.finalize(self, _unused.append, (self._tracker, linker)).atexit = False

    def __getitem__(self, name: str) -> int:
        address: int = self._tracker[name]
        return address


def _compile_routines(name: str) -> bytes:
    from kscript_llvm.abi import Module
    from kscript_llvm.compile import object_code

    write = getattr(importlib.import_module(f"kscript_cpu.{name}"), f"{name}_module")
    return object_code(Module(write(Target()).text()), Target(), name in _OPTIMIZED)


def routines_code(name: str) -> bytes:
    """The routines that `NAME.NAME_module` writes, from the disk cache if they are there."""
    if name not in known_routines:
        key = "routines", name, Target()
        if entry := cache.read(key):
            known_routines[name] = entry[1][0]
        else:
            known_routines[name] = _compile_routines(name)
            cache.write(key, {}, [known_routines[name]])
    return known_routines[name]


def load_for_good(name: str, exports: Iterable[str], imports: Mapping[str, int] = {}) -> Library:
    """Load `routines_code`, and never unload it."""
    with deep_recursion():
        _for_good.append(library := Library(routines_code(name), exports, imports))
    return library
