"""The one place that picks a back end. Each is imported when it is first used."""

import pkgutil
from typing import TYPE_CHECKING

from kscript.target import Target

if TYPE_CHECKING:
    from kscript.driver.compiled import Compiled
    from kscript.driver.kernel import Kernel

_CLASSES = {
    "cpu": "kscript.driver.cpu:CpuCompiled",
    "cuda": "kscript.driver.cuda:CudaCompiled",
    "cuda-sim": "kscript.driver.cuda:CudaCompiled",
}


def compiled_class(kind: str) -> "type[Compiled]":
    """The subclass of `Compiled` for a `Target.kind`."""
    found: type[Compiled] = pkgutil.resolve_name(_CLASSES[kind])
    return found


def compiled_for(built: "Kernel", target: Target, original: "Kernel | None" = None) -> "Compiled":
    """The callable that builds `built` for `target`, where `original` is the kernel before any schedule."""
    interface = (original or built).interface
    if interface.needs_python or (interface.handed_back and target.is_gpu):
        from kscript.driver.handing import Handing

        return Handing(built, target, original)
    return compiled_class(target.kind)(built, target, original)


def portable(target: Target) -> str | Target:
    """What to send to another process: for this machine's target, only its kind, so that each takes its own."""
    return target.kind if target == Target(target.kind) else target
