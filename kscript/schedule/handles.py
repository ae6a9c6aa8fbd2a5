"""Handles are the printed names of blocks and loops, so they survive steps, undo and pickling."""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from kscript.analysis.rewrite import blocks_in, loops_in
from kscript.analysis.sites import Unproved
from kscript.ir.nodes import Block, Buffer, For, Function
from kscript.ir.traverse import read_buffers, written_buffers


class Handle(str):
    __slots__ = ()

    @property
    def name(self) -> str:
        return str(self)


class LoopHandle(Handle):
    __slots__ = ()


class BlockHandle(Handle):
    __slots__ = ()


def _unknown(kind: str, name: object, valid: Sequence[str], fate: str | None) -> Unproved:
    listing = f"The {kind}s are: {', '.join(valid) or 'none'}."
    if not isinstance(name, str):
        return Unproved(f"a {kind} is given by its handle or its name, not by {name!r}", hint=listing)
    if fate:
        return Unproved(f"{kind} {name} {fate}", hint=listing)
    close = get_close_matches(name, valid, 1)
    return Unproved(f"there is no {kind} {name!r}", hint=f"Did you mean {close[0]}? {listing}" if close else listing)


def find_loop(kernel: Function, name: object, retired: Mapping[str, str]) -> For:
    loops = {loop.name: loop for loop in loops_in(kernel.body)}
    if isinstance(name, BlockHandle):
        raise Unproved(f'"{name}" is a block, and a loop is needed', hint=f"get_loops({name!r}) gives its loops.")
    if isinstance(name, str) and name in loops:
        return loops[name]
    raise _unknown("loop", name, list(loops), retired.get(str(name)))


def find_block(kernel: Function, name: object, retired: Mapping[str, str]) -> Block:
    blocks = {block.name: block for block in blocks_in(kernel.body)}
    if isinstance(name, LoopHandle):
        raise Unproved(f"{name} is a loop, and a block is needed", hint=f"The blocks are: {', '.join(blocks)}.")
    if isinstance(name, str):
        # TVM renames a block when its init is split off.
        for known in (name, name.removesuffix("_update")):
            if known in blocks:
                return blocks[known]
    raise _unknown("block", name, list(blocks), retired.get(str(name)))


def outputs(kernel: Function, block: Block) -> list[Buffer]:
    return [buffer for buffer in written_buffers([block]) if buffer in kernel.arguments or buffer in kernel.temporaries]


def inputs(kernel: Function, block: Block) -> list[Buffer]:
    """As in TVM, a reduction that has its init does not count as reading its result."""
    own = written_buffers(block.init)
    read = read_buffers((*block.body, *block.init))
    return [buffer for buffer in read if buffer not in own and buffer in (*kernel.arguments, *kernel.temporaries)]


def find_buffer(kernel: Function, block: Block, buffer: object, side: str, either: bool = False) -> Buffer:
    """A buffer that `block` reads or writes, as `side` says: by name, by index or as TVM's `("read", index)`."""
    if isinstance(buffer, (tuple, list)) and len(buffer) == 2 and buffer[0] in ("read", "write"):
        return find_buffer(kernel, block, buffer[1], buffer[0])
    choices = (inputs if side == "read" else outputs)(kernel, block)
    if type(buffer) is int and 0 <= buffer < len(choices):
        buffer = choices[buffer].name
    if either:
        choices = list(dict.fromkeys(outputs(kernel, block) + inputs(kernel, block)))
    for choice in choices:
        if choice.name == buffer and choice.container:
            raise Unproved(f"{buffer} is a {choice.container}, and this step takes an array")
        if choice.name == buffer:
            return choice
    verb = "use" if either else side
    names = ", ".join(choice.name for choice in choices) or "nothing"
    raise Unproved(f'block "{block.name}" does not {verb} a buffer {buffer!r}', hint=f"It {verb}s: {names}.")
