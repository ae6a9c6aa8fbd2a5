"""A frozen description of the machine that code is made for."""

import functools
from dataclasses import dataclass
from pathlib import Path

_USUAL_CACHE_BYTES = (32 << 10, 512 << 10, 8 << 20)
_AVX512_CPUS = (
    "x86-64-v4", "skylake-avx512", "cascadelake", "cooperlake", "icelake-client", "icelake-server", "tigerlake",
    "rocketlake", "sapphirerapids", "emeraldrapids", "graniterapids", "znver4", "znver5",
)  # fmt: skip
_AVX2_CPUS = ("x86-64-v3", "haswell", "broadwell", "skylake", "alderlake", "raptorlake", "znver1", "znver2", "znver3")
_V2 = ("cx16", "popcnt", "sahf", "sse4.2")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_LEVELS = {"": (), "generic": (), "x86-64": (), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}


@dataclass(frozen=True, slots=True)
class Target:
    """A machine to compile for. With only a kind, it is this machine."""

    kind: str = "cpu"
    triple: str = ""
    cpu: str = ""
    arch: str = ""
    features: str = ""
    cache_bytes: tuple[int, ...] = _USUAL_CACHE_BYTES

    def __post_init__(self) -> None:
        if self.kind != "cpu":
            raise ValueError(f"unknown target {self.kind!r}; the targets are: 'cpu'")
        if not self.triple:
            host = _host_fields()
            for name in ("triple",) if self.cpu else host:
                object.__setattr__(self, name, host[name])

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}," in self.features + ","

    @property
    def runs_here(self) -> bool:
        """Whether this machine has every instruction that the code may use."""
        host = Target()
        wanted = [feature[1:] for feature in self.features.split(",") if feature.startswith("+")]
        if self.triple != host.triple or self.cpu not in (host.cpu, *_LEVELS):
            return False
        return all(map(host.has, (*wanted, *_LEVELS.get(self.cpu, ()))))

    @property
    def vector_bytes(self) -> int:
        if self.has("avx512bw") or self.cpu in _AVX512_CPUS:
            return 64
        return 32 if self.has("avx2") or self.cpu in _AVX2_CPUS else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_fma(self) -> bool:
        return not self.is_x86 or self.has("fma") or self.cpu in _AVX2_CPUS + _AVX512_CPUS

    @property
    def has_cheap_masks(self) -> bool:
        """Whether a masked load or store costs about as much as a whole one."""
        return self.vector_bytes == 64

    @property
    def line_bytes(self) -> int:
        return 128 if "apple" in self.triple and not self.is_x86 else 64


def as_target(target: "str | Target") -> Target:
    return target if isinstance(target, Target) else Target(target)


@functools.cache
def _host_fields() -> dict[str, object]:
    from llvmlite import binding

    return {
        "triple": binding.get_process_triple(),
        "cpu": binding.get_host_cpu_name(),
        "features": binding.get_host_cpu_features().flatten(),
        "cache_bytes": _host_cache_bytes(),
    }


def _host_cache_bytes() -> tuple[int, ...]:
    sizes = dict(enumerate(_USUAL_CACHE_BYTES, 1))
    for cache in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        if cache.with_name("type").read_text().strip() != "Instruction":
            sizes[int(cache.with_name("level").read_text())] = int(cache.read_text().strip().rstrip("K")) << 10
    return sizes[1], sizes[2], sizes[3]
