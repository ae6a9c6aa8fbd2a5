import pytest

import kscript as ks
from kscript.driver.cpu import CpuCompiled
from kscript.lower.pipeline import lower
from kscript_cpu.generate import binary
from kscript_cpu.records import KERNEL
from kscript_llvm.compile import object_code
from kscript_llvm.emit import emit

MACHINES = {
    "avx512": ks.Target(triple="x86_64-unknown-linux-gnu", cpu="x86-64-v4"),
    "sse2": ks.Target(triple="x86_64-unknown-linux-gnu", cpu="x86-64"),
    "neon": ks.Target(triple="aarch64-unknown-linux-gnu", cpu="generic"),
}


@pytest.fixture
def like(monkeypatch, tmp_path):
    """`like(name)` makes builds take another machine's decisions: its lanes, masks and shuffles.

    LLVM then compiles that IR for the other machine, which must not abort, and for this one, which runs it.
    """

    def use(name):
        def generate(self, scheduled, may_alias):
            program = lower(scheduled, MACHINES[name], may_alias)
            module = emit(program, MACHINES[name], KERNEL)
            assert object_code(module, MACHINES[name])
            return binary(module, self.target, [program])

        if name != "host":
            monkeypatch.setenv("KSCRIPT_CACHE_DIR", str(tmp_path))
            monkeypatch.setattr(CpuCompiled, "_generate", generate)

    return use
