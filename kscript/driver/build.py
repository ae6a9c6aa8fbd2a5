"""`ks.build` and `ks.lower`."""

from typing import Any

from kscript.driver.backends import compiled_for
from kscript.driver.compiled import Compiled
from kscript.driver.kernel import Kernel
from kscript.target import Target, as_target


def _uncompiled(thing: Any, target: Target) -> Compiled:
    if isinstance(thing, Kernel):
        return compiled_for(thing, target)
    if isinstance(thing, Compiled):
        return compiled_for(thing.built, target, thing.kernel)
    if not isinstance(getattr(thing, "original", None), Kernel):
        hint = ", with @ks.kernel on it" if callable(thing) else ""
        if hasattr(thing, "get_concrete_function"):
            hint = " such as f.get_concrete_function(*arguments).graph"
        raise TypeError(f"expected a kernel, a Schedule or a graph{hint}, but got {thing!r}")
    return compiled_for(Kernel.from_function(thing.kernel.function, auto=False), target, thing.original)


def build(thing: Any, target: str | Target = "cpu") -> Any:
    """A compiled callable. A kernel or a graph is scheduled automatically; a `Schedule` is built as it stands."""
    target = as_target(target)
    if hasattr(thing, "build") and not hasattr(thing, "original"):  # the layers above, such as graphs, build themselves
        return thing.build(target)
    compiled = _uncompiled(thing, target)
    compiled.prepare()
    return compiled


def lower(thing: Any, target: str | Target = "cpu") -> str:
    """The flat loops that code is generated from, as text."""
    if hasattr(thing, "optimize"):  # a graph or a network
        return "\n\n".join(lower(fused.kernel, target) for fused in thing.optimize(target).kernels)
    return _uncompiled(thing, as_target(target)).source("lowered")
