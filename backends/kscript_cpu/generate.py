"""From a lowered program to the `Binary` that `native` loads."""

from collections.abc import Iterable
from dataclasses import replace

from kscript.ir.nodes import Allocate, For, LoopKind
from kscript.ir.program import Program, on_stack
from kscript.ir.traverse import find
from kscript.runtime.faults import fault_to_json
from kscript.runtime.interface import Binary
from kscript.target import Target
from kscript_cpu.containers import routines_for
from kscript_cpu.records import KERNEL
from kscript_llvm.abi import Module
from kscript_llvm.compile import assembly, object_code, optimized_text
from kscript_llvm.emit import emit


def binary(module: Module, target: Target, programs: Iterable[Program]) -> Binary:
    """`module` defines the function `KERNEL`, and holds the code of `programs`."""
    body = [stmt for program in programs for stmt in program.body]
    details = {
        "faults": [fault_to_json(fault.failure, fault.message, fault.span) for fault in module.faults],
        "allocates": not all(map(on_stack, find(Allocate, body))),
        "is_parallel": any(loop.kind is LoopKind.PARALLEL for loop in find(For, body)),
    }
    return Binary(object_code(module, target), details)


def _module(program: Program, target: Target) -> Module:
    module = emit(program, target, KERNEL)
    routines = routines_for(program.body)
    return replace(module, text=module.text + routines, needs_optimizer=True) if routines else module


def generate(program: Program, target: Target) -> Binary:
    return binary(_module(program, target), target, [program])


def source(program: Program, target: Target, kind: str) -> str:
    if kind not in ("llvm", "asm"):
        raise ValueError(f"code for the CPU has the sources 'llvm' and 'asm', not {kind!r}")
    return (optimized_text if kind == "llvm" else assembly)(_module(program, target), target)
