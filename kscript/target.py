"""A frozen description of the machine that code is made for."""

import ctypes
import functools
import re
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

_KINDS = ("cpu", "cuda", "cuda-sim")
_USUAL_ARCH = "sm_80"  # with no GPU to ask; every later one runs its code too
# By compute capability: the oldest PTX version that serves, and the KiB of shared memory in a block.
_GPUS = {
    **dict.fromkeys((53, 60, 61, 62), (63, 48)),
    **{70: (63, 96), 72: (63, 96), 75: (63, 64), 80: (70, 163), 86: (71, 99), 87: (74, 163), 89: (78, 99)},
    **dict.fromkeys((90, 100, 103), (80, 227)),
}
_NEWER_GPU = (80, 99)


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
        if self.kind not in _KINDS:
            raise ValueError(f"unknown target {self.kind!r}; the targets are: {', '.join(map(repr, _KINDS))}")
        if self.is_gpu:
            for name, value in _gpu_fields(self.arch or (self.kind == "cuda" and _device_arch()) or _USUAL_ARCH):
                object.__setattr__(self, name, value)
        elif not self.triple:
            host = _host_fields()
            for name in ("triple",) if self.cpu else host:
                object.__setattr__(self, name, host[name])

    @property
    def is_gpu(self) -> bool:
        return self.kind != "cpu"

    @property
    def capability(self) -> int:
        """A GPU's compute capability: 86 for sm_86."""
        return int(self.arch.removeprefix("sm_").rstrip("af"))

    @property
    def shared_bytes(self) -> int:
        """The shared memory that one block of threads may have."""
        return _GPUS.get(self.capability, _NEWER_GPU)[1] << 10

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


def _gpu_fields(arch: str) -> list[tuple[str, str]]:
    name = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if name is None or (int(name[1]) < 100 and arch.replace("90a", "90") not in [f"sm_{known}" for known in _GPUS]):
        raise ValueError(f"unknown GPU architecture {arch!r}; use one from 'sm_53' on, such as 'sm_86' or 'sm_90a'")
    capability = int(name[1])
    cpu, version = arch if capability < 100 else "sm_90", _GPUS.get(capability, _NEWER_GPU)[0]
    return [("arch", arch), ("triple", "nvptx64-nvidia-cuda"), ("cpu", cpu), ("features", f"+ptx{version}")]


def _device_arch() -> str:
    """That of the first GPU, or nothing if there is none."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ""
    major, minor = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0):
        return ""
    return f"sm_{major.value}{minor.value}".replace("sm_90", "sm_90a")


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
