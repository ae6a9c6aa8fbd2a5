"""The passes for a GPU, in their order."""

from collections.abc import Collection
from dataclasses import replace

from kscript.analysis.inits import hoist_inits
from kscript.analysis.races import dependent_loops
from kscript.errors import KernelError, ScheduleError
from kscript.ir.launches import launch_at, shared_bytes_of
from kscript.ir.limits import deep_recursion
from kscript.ir.nodes import (
    Allocate,
    Body,
    Buffer,
    For,
    Function,
    LoopKind,
    Stmt,
    Var,
)
from kscript.ir.program import ArrayArgument, Program
from kscript.ir.tensor_cores import has_attention
from kscript.ir.traverse import find
from kscript.lower.frame import Frame
from kscript.lower.gpu.asynchronous import pipeline_loops
from kscript.lower.gpu.attention.launch import attention_launch
from kscript.lower.gpu.barriers import insert_barriers
from kscript.lower.gpu.finishing import choose_instructions, shape_loops
from kscript.lower.gpu.grid import check_blocks_are_independent, launch_inits_first, unfuse_blocks
from kscript.lower.gpu.host import bind_parallel_loops, divide_into_launches, is_host_check
from kscript.lower.gpu.leaves import leaf, open_blocks, tidy
from kscript.lower.gpu.memory import place_temporaries
from kscript.lower.gpu.multiples import in_multiples
from kscript.lower.gpu.padding import pad_tiles
from kscript.lower.gpu.reductions import gather_reductions
from kscript.lower.gpu.resident import keep_rows_in_registers
from kscript.lower.gpu.sharing import share_tiles
from kscript.lower.gpu.tensorize import fence_tiles, tensorize_loops, wait_only_after_products
from kscript.lower.gpu.threads import bind_axes, find_threads, is_higher_digit
from kscript.lower.gpu.uniform import even_out_loops, for_every_thread
from kscript.lower.gpu.virtual import interleave_virtual_threads
from kscript.lower.gpu.wide import widen_accesses
from kscript.lower.guards import hoist_guards
from kscript.lower.scopes import Scope
from kscript.lower.simplify import simplify
from kscript.lower.temporaries import allocate_temporaries
from kscript.target import Target


def lower(function: Function, target: Target, may_alias: frozenset[Buffer] = frozenset()) -> Program:
    """`may_alias` are the parameters that may be the same array as another."""
    with deep_recursion():
        _refuse_containers(function)
        function = launch_inits_first(function)
        check_blocks_are_independent(hoist_inits(function))
        frame = Frame.of(unfuse_blocks(function), may_alias)
        has_tiles = any(buffer.scope == "shared" for buffer in frame.function.temporaries)
        ordered = dependent_loops(frame.function, LoopKind.THREAD, exact=False) if has_tiles else set()

        def launch(body: Body, scope: Scope) -> Stmt:
            if isinstance(body[0], For) and has_attention(body):
                return attention_launch(body[0], scope, target, function.fastmath)
            return _launch(body, scope, target, ordered, may_alias)

        body = bind_parallel_loops(open_blocks(allocate_temporaries(_for_any_sizes(frame.function))))
        body = divide_into_launches(body, frame.scope, launch)
        program = frame.program(body)
        on_host = tuple(filter(is_host_check, frame.checks))
        on_device = tuple(check for check in frame.checks if check not in on_host)
        body = (launch((leaf(*on_device),), Scope.after(on_host)), *program.body) if on_device else program.body

        pairs = zip(frame.arguments, program.arguments, strict=True)
        unaligned = {
            flat.buffer
            for given, flat in pairs
            if isinstance(given, ArrayArgument) and isinstance(flat, ArrayArgument) and given.buffer.strides is not None
        }
        body = in_multiples(keep_rows_in_registers(body, frame.scope), frame.scope)
        body = widen_accesses(body, frame.scope, unaligned, target)
        body = choose_instructions(shape_loops(body, frame.scope), target)
        _check_shared_memory(body, target)
        return replace(program, checks=on_host, body=body)


def _launch(body: Body, scope: Scope, target: Target, ordered: Collection[Var], may_alias: frozenset[Buffer]) -> Stmt:
    threads, body = find_threads(body, scope)
    body = tidy(even_out_loops(bind_axes(body, threads), threads), threads.scope)
    body = interleave_virtual_threads(tensorize_loops(pad_tiles(body, threads), threads, target, ordered))
    body = tidy(share_tiles(body, threads, ordered), threads.scope)
    body = place_temporaries(gather_reductions(body, threads), threads)
    body = insert_barriers(pipeline_loops(body, threads, target), threads, may_alias)
    body = simplify(fence_tiles(for_every_thread(body, threads)), threads.scope)
    return threads.launch(wait_only_after_products(hoist_guards(body, threads.scope)))


def _for_any_sizes(function: Function) -> Function:
    """Tiles must have the shapes that they were scheduled with, which what a class of sizes implies could change."""
    return replace(function, requires=tuple(check for check in function.requires if check.failure != "decline"))


def _refuse_containers(function: Function) -> None:
    for buffer in function.arguments:
        if buffer.container:
            raise KernelError(
                f"{function.name} uses the list or dictionary {buffer.name}, and those exist only on the CPU"
            )


def _check_shared_memory(body: Body, target: Target) -> None:
    for loop in find(For, body):
        if loop.thread_axis == "blockIdx.x" and not is_higher_digit(loop):
            buffers = {each.buffer for each in find(Allocate, launch_at(loop).body) if each.buffer.scope == "shared"}
            sizes = sorted(((shared_bytes_of(buffer), buffer.name) for buffer in buffers), reverse=True)
            if (total := sum(size for size, _ in sizes)) > target.shared_bytes:
                limit = f"{target.arch} has {target.shared_bytes:,}"
                problem = f"a block would need {total:,} bytes of shared memory, and {limit}"
                raise ScheduleError(
                    problem, hint="It holds " + ", ".join(f"{name} ({size:,})" for size, name in sizes) + "."
                )
