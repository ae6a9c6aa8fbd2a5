"""LLVM IR text to machine code, for this machine or another."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import binding
from llvmlite.binding.newpassmanagers import NewPassManager

from kscript.target import Target
from kscript_llvm.abi import Module

# Target machines are shared, and LLVM's are not safe to use from two threads.
_lock = threading.RLock()


def object_code(module: Module, target: Target, optimize: bool = True) -> bytes:
    """A position-independent object file. Without `optimize` it is made as quickly as possible."""
    with _prepared(module, target, optimize) as parsed:
        return bytes(_machine(target, optimize).emit_object(parsed))


def assembly(module: Module, target: Target, optimize: bool = True) -> str:
    with _prepared(module, target, optimize) as parsed:
        return str(_machine(target, optimize).emit_assembly(parsed))


def optimized_text(module: Module, target: Target) -> str:
    """The IR as the code generator receives it."""
    with _prepared(module, target, True) as parsed:
        return str(parsed)


@functools.cache
def _machine(target: Target, optimize: bool) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2 if optimize else 0, reloc="pic", codemodel="small"
    )


@contextmanager
def _prepared(module: Module, target: Target, optimize: bool) -> Iterator[binding.ModuleRef]:
    # A context keeps every constant and type that it has seen, so each module gets its own.
    with _lock, binding.create_context() as context:
        machine = _machine(target, optimize)
        header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{target.triple}"\n'
        with binding.parse_assembly(header + module.text, context) as parsed:
            parsed.verify()  # The passes end the process on invalid IR.
            if optimize:
                _run_passes(parsed, machine, module.needs_optimizer)
            yield parsed


def _run_passes(parsed: binding.ModuleRef, machine: binding.TargetMachine, everything: bool) -> None:
    with binding.create_pipeline_tuning_options(3) as options:
        options.slp_vectorization = not machine.triple.startswith("nvptx")
        with binding.create_pass_builder(machine, options) as builder:
            passes = builder.getModulePassManager() if everything else _short_pipeline()
            passes.run(parsed, builder)
            # A pass manager cannot run twice, and llvmlite's `close` does not free it.
            NewPassManager._dispose(passes)
            passes.detach()


def _short_pipeline() -> binding.ModulePassManager:
    """Enough for code that is already vectorised, unrolled and hoisted. `instcombine` would only narrow its masks."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_simplify_cfg_pass()
    return passes
