"""Makes the names of blocks, loops and buffers unique, since they are the handles of a schedule."""

from dataclasses import replace

from kscript.analysis.normalize.blocking import PLAIN, is_plain
from kscript.analysis.rewrite import fixed_names, loop_variables, map_blocks, rename_loops, with_buffers
from kscript.ir.names import Names
from kscript.ir.nodes import Allocate, Block, Function, Prefetch, Var
from kscript.ir.traverse import find, written_buffers


def _natural_name(block: Block) -> str:
    if block.name != PLAIN:
        return block.name.removeprefix(PLAIN)
    private = {allocation.buffer for allocation in find(Allocate, block.body)}
    written = [buffer.name for buffer in written_buffers(block.body) if buffer not in private]
    return written[0] if written else "prefetch" if find(Prefetch, block.body) else "check"


def _name_blocks(function: Function) -> Function:
    blocks = find(Block, function.body)
    names, chosen = Names(), {}
    for block in sorted(blocks, key=lambda block: block.name == PLAIN):
        chosen[block] = names.fresh(_natural_name(block))
    renamed = {
        block: replace(block, name=name) for block, name in chosen.items() if is_plain(block) or name != block.name
    }
    return replace(function, body=map_blocks(function.body, lambda block, _: renamed.get(block, block)))


def _name_loops(function: Function, names: Names) -> Function:
    renamed = {var: Var(name) for var in loop_variables(function.body) if (name := names.fresh(var.name)) != var.name}
    return replace(function, body=rename_loops(function.body, renamed)) if renamed else function


def assign_names(function: Function) -> Function:
    function = _name_blocks(function)
    names = Names(fixed_names(function))
    owned = (*(result.buffer for result in function.results), *function.temporaries)
    renamed = {
        buffer: replace(buffer, name=name) for buffer in owned if (name := names.fresh(buffer.name)) != buffer.name
    }
    return _name_loops(with_buffers(function, renamed) if renamed else function, names)
