"""An object file that a C program can link: a kernel's variants, a plain function over them, the pool and allocator."""

import ctypes
from collections.abc import Sequence

from llvmlite import binding

from kscript.ir.dtypes import FLOAT32, FLOAT64
from kscript.ir.nodes import Buffer, Var
from kscript.ir.program import Program
from kscript.runtime.cache import compiler_version
from kscript.target import Target
from kscript_cpu.allocator import allocator_module
from kscript_cpu.c_signature import CSignature, measuring_program
from kscript_cpu.header import THREADS, symbol
from kscript_cpu.pool import pool_module
from kscript_cpu.records import (
    ALLOCATE,
    MAX_THREADS,
    OPAQUE_BYTES,
    PARALLEL_FOR,
    POOL,
    RELEASE,
    WORD_BYTES,
    Argument,
    Call,
    Pool,
)
from kscript_cpu.routines import Routine, Word
from kscript_llvm.abi import Fault, Module, Status
from kscript_llvm.builder import ModuleBuilder
from kscript_llvm.compile import object_code
from kscript_llvm.emit import emit

_DEFAULT_THREADS = "kscript_default_threads"
_SHARED = (ALLOCATE, RELEASE, PARALLEL_FOR, POOL, _DEFAULT_THREADS)
_APPLE_PROCESSORS_ONLINE = 58
_MESSAGES = ("no error", "the sizes are too large to compute with", "out of memory")


def _count_cpus(routine: Routine, target: Target) -> Word:
    if "linux" not in target.triple:
        return routine.call("sysconf", _APPLE_PROCESSORS_ONLINE)
    mask, count = routine.stack(OPAQUE_BYTES), routine.local(0)
    status = routine.call("sched_getaffinity", 0, OPAQUE_BYTES, mask, returns="i32")
    with routine.when(status.equals(0)), routine.count(0, OPAQUE_BYTES // WORD_BYTES) as index:
        bits = routine.code.call_external("i64", "llvm.ctpop.i64", ("i64", str(mask.word(index).get())))
        count.add(Word(routine.code, bits))
    return count.get()


def _define_set_up_pool(module: ModuleBuilder, target: Target) -> Routine:
    forget = Routine(module, "forget_workers", 0)
    forget.call("memset", forget.external(POOL), 0, ctypes.sizeof(Pool))
    forget.give()

    routine = Routine(module, "set_up_pool", 0)
    chosen, default = (
        routine.address_of(module.variable(name, "weak global i64 0")).word() for name in (THREADS, _DEFAULT_THREADS)
    )
    with routine.when(default.get().equals(0)), routine.when(default.atomic_replace(0, 1)):
        routine.call("pthread_atfork", 0, 0, routine.address_of(forget))
        text, asked = routine.call("getenv", routine.address_of(module.string("KSCRIPT_NUM_THREADS"))), routine.local(0)
        with routine.when(text.differs(0)):
            asked.set(routine.call("atol", text))
        default.set((asked.get() > 0).pick(asked.get(), _count_cpus(routine, target).at_least(1)))
    threads = (chosen.get() > 0).pick(chosen.get(), default.get()).at_most(MAX_THREADS)
    routine.external(POOL)[Pool.threads].set(threads)
    routine.give()
    return routine


def _define_new_result(module: ModuleBuilder) -> Routine:
    """Null would mean a failure, so an empty result without memory gets any other address."""
    routine = Routine(module, "new_result", 3)
    call, index, _ = routine.params
    data = call[Call.results].get().record(Argument, index)[Argument.data].get().word().get()
    routine.give(data.equals(0).pick(call, data))
    return routine


def _passed_as(value: Buffer | Var) -> str:
    if isinstance(value, Buffer):
        return "i64"
    return {FLOAT32: "float", FLOAT64: "double"}.get(value.dtype, f"i{value.dtype.bits}")


def _define_function(module: ModuleBuilder, signature: CSignature, parts: dict[str, Module], target: Target) -> None:
    """`parts` are the measuring program and then the variants. Their faults are numbered in that order."""
    set_up_pool, new_result = _define_set_up_pool(module, target), _define_new_result(module)
    types = list(map(_passed_as, signature.values))
    routine = Routine(module, symbol(signature), 0, types, exported=True, plain=False, returns="i32")
    code, table = routine.code, routine.stack(signature.table_length * WORD_BYTES)

    as_scalars, arguments = (routine.stack((len(types) + 1) * ctypes.sizeof(Argument)) for _ in range(2))
    as_scalars.record(Argument, len(types))[Argument.data].set(table)
    for index, (value, type, passed) in enumerate(zip(signature.values, types, code.params, strict=True)):
        cell, argument = routine.stack(WORD_BYTES), arguments.record(Argument, index)
        code.store(type, passed, cell.word().pointer)
        as_scalars.record(Argument, index)[Argument.data].set(cell)
        argument[Argument.data].set(Word(code, passed) if isinstance(value, Buffer) else cell)
        if isinstance(value, Buffer):
            shape = table + signature.table_offset(value) * WORD_BYTES
            argument[Argument.shape].set(shape)
            argument[Argument.byte_strides].set(shape + len(value.shape) * WORD_BYTES)

    call = routine.stack(ctypes.sizeof(Call))
    for field, name in ((Call.allocate, ALLOCATE), (Call.release, RELEASE), (Call.parallel_for, PARALLEL_FOR)):
        call[field].set(routine.address_of(module.declare(name, "i64")))
    call[Call.new_result].set(routine.address_of(new_result))
    call[Call.results].set(as_scalars.record(Argument, len(signature.parameters)))
    routine.call(set_up_pool)

    earlier_faults = 0
    for number, (name, part) in enumerate(parts.items()):
        call[Call.fault].set(0)
        status = routine.call(name, arguments if number else as_scalars, call, returns="i32")
        with routine.when(status.differs(Status.DECLINED if number else Status.OK)):
            renumbered = (status >= Status.FIRST_FAULT).pick(status + earlier_faults, status)
            code.ret(code.value(f"trunc i64 {renumbered} to i32"))
        earlier_faults += len(part.faults)
    routine.give(Status.DECLINED.value)


def _message(fault: Fault) -> str:
    place = f" (line {fault.span.line}: {fault.span.text.strip()})" if fault.span else ""
    return fault.message.format(*"?" * fault.message.count("{")) + place


def _define_error(module: ModuleBuilder, signature: CSignature, parts: dict[str, Module]) -> None:
    routine = Routine(module, f"{symbol(signature)}_error", 0, ["i32"], exported=True)
    status = Word(routine.code, routine.code.value(f"sext i32 {routine.code.params[0]} to i64"))
    faults = (_message(fault) for part in parts.values() for fault in part.faults)
    for number, message in enumerate((*_MESSAGES, *faults)):
        routine.give_if(status.equals(number), routine.address_of(module.string(message)))
    routine.give(routine.address_of(module.string("unknown status")))


def _linked(texts: Sequence[str], private: Sequence[str]) -> str:
    with binding.create_context() as context, binding.parse_assembly(texts[0], context) as whole:
        for text in texts[1:]:
            whole.link_in(binding.parse_assembly(text, context))
        for value in (*whole.functions, *whole.global_variables):
            if value.name in private:
                value.linkage = "internal"
            elif value.name in _SHARED:  # by all the kernels in a program that come from the same compiler
                value.linkage, value.name = "weak_any", f"{value.name}_{compiler_version()[:8]}"
        return str(whole)


def object_file(signature: CSignature, variants: Sequence[Program], target: Target) -> bytes:
    programs = {f"kscript_part{number}": each for number, each in enumerate((measuring_program(signature), *variants))}
    parts = {name: emit(program, target, name) for name, program in programs.items()}
    module = ModuleBuilder()
    _define_function(module, signature, parts, target)
    _define_error(module, signature, parts)
    texts = [each.text() for each in (module, pool_module(target), allocator_module(target))]
    text = _linked([*texts, *(part.text for part in parts.values())], list(parts))
    return object_code(Module(text, needs_optimizer=any(part.needs_optimizer for part in parts.values())), target)
