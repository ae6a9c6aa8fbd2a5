"""Whether one array may be passed as both an input and an output."""

from kscript.analysis.accesses import Access, uses_by_buffer, writes
from kscript.analysis.conflicts import free_loops
from kscript.analysis.inits import hoist_inits
from kscript.analysis.sites import sites
from kscript.ir.nodes import Body, Buffer, For, Function, While
from kscript.ir.traverse import bodies, read_buffers, written_buffers


def safe_in_place(function: Function, read: Buffer, written: Buffer) -> bool:
    """Whether each cell of `read` is last read before that cell of `written` is first written, in any run."""
    function = hoist_inits(function)
    uses = uses_by_buffer(function)
    if writes(uses.get(read, ())) or len(read.shape) != len(written.shape):
        return False
    turn = {site.block.name: position for position, site in enumerate(sites(function))}

    def comes_first(load: Access, store: Access) -> bool:
        free = free_loops(load, store, 0)
        same_block = load.site is store.site and not _reads_after_write(load.site.block.body, read, written)
        in_order = turn[load.site.block.name] < turn[store.site.block.name] or same_block
        return free is None or (not free and in_order)

    return all(comes_first(load, store) for load in uses.get(read, ()) for store in writes(uses.get(written, ())))


def _reads_after_write(body: Body, read: Buffer, written: Buffer) -> bool:
    """Whether one run of `body` can read from `read` after it has stored to `written`."""
    dirty = False
    for stmt in body:
        stores = written in written_buffers([stmt])
        dirty |= stores and isinstance(stmt, (For, While))
        if dirty and read in read_buffers([stmt]):
            return True
        if any(_reads_after_write(inner, read, written) for inner in bodies(stmt)):
            return True
        dirty |= stores
    return False
