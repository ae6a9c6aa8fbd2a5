"""A frozen description of the machine that code is made for."""

import ctypes
import functools
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_USUAL_CACHE_BYTES = (32 << 10, 512 << 10, 8 << 20)
_V2 = ("cx16", "popcnt", "sahf", "sse4.2")
_V3 = (*_V2, "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_LEVELS = {"": (), "generic": (), "x86-64": (), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
# LLVM ends the process on some names that it does not know, so another machine's CPU must be one of these.
_AVX512_CPUS = """
    skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake sapphirerapids
    emeraldrapids graniterapids znver4 znver5
"""
_AVX2_CPUS = "haswell broadwell skylake alderlake raptorlake meteorlake sierraforest znver1 znver2 znver3"
_SSE4_CPUS = "nehalem westmere sandybridge ivybridge silvermont goldmont goldmont-plus tremont"
_ARM_CPUS = """
    generic cortex-a35 cortex-a53 cortex-a55 cortex-a57 cortex-a72 cortex-a73 cortex-a75 cortex-a76 cortex-a77
    cortex-a78 cortex-a78ae cortex-a710 cortex-x1 carmel neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 ampere1
    apple-m1 apple-m2 apple-m3 apple-m4
"""
_CPUS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        **_LEVELS,
        **dict.fromkeys(_SSE4_CPUS.split(), _V2),
        **dict.fromkeys(_AVX2_CPUS.split(), _V3),
        **dict.fromkeys(_AVX512_CPUS.split(), _V4),
    },
    "aarch64": dict.fromkeys(("", *_ARM_CPUS.split()), ()),
}
_ARCHITECTURES = {"x86_64": "x86_64", "x86-64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}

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
        else:
            for name, setting in _cpu_fields(self).items():
                object.__setattr__(self, name, setting)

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
        if self.is_gpu:
            here = Target(self.kind)
            fits = self.cpu == here.cpu if self.cpu.endswith("a") else self.capability <= here.capability
            return self.kind == "cuda-sim" or not _device_arch() or (fits and self.shared_bytes <= here.shared_bytes)
        host = Target()
        wanted = [feature[1:] for feature in self.features.split(",") if feature.startswith("+")]
        return self.triple == host.triple and self.cpu in (host.cpu, *_LEVELS) and all(map(host.has, wanted))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def has_cheap_masks(self) -> bool:
        """Whether a masked load or store costs about as much as a whole one."""
        return self.vector_bytes == 64

    def masks(self, element_bytes: int) -> bool:
        """Whether the machine has masked loads and stores for elements of this size."""
        return self.has_cheap_masks or (self.vector_bytes == 32 and element_bytes >= 4)

    @property
    def line_bytes(self) -> int:
        return 128 if "apple" in self.triple and not self.is_x86 else 64


def as_target(target: "str | Target") -> Target:
    return target if isinstance(target, Target) else Target(target)


def _full_triple(text: str, host: str) -> str:
    """One spelling for each machine. With no system it is Linux, or this one's if the architecture is the same."""
    first, _, system = text.replace("x86-64", "x86_64").partition("-")
    if first not in _ARCHITECTURES or not re.fullmatch(
        r"|(\w+-)?linux(-gnu|-musl)?|apple-(darwin|macosx?)[\d.]*", system
    ):
        raise ValueError(
            f"cannot compile for {text!r}: the machines are x86_64 and aarch64 under Linux or macOS, "
            "as in 'aarch64-linux-gnu' and 'arm64-apple-darwin'"
        )
    arch, host_arch = _ARCHITECTURES[first], _ARCHITECTURES.get(host.partition("-")[0])
    if arch == host_arch and (not system or ("apple" in system) == ("apple" in host)):
        return host
    return f"{arch}-{system if 'apple' in system else 'unknown-linux-gnu'}"


def _cpu_fields(given: Target) -> dict[str, Any]:
    host = _host_fields()
    if not (given.triple or given.arch or given.cpu or given.features):
        return host if given.cache_bytes == _USUAL_CACHE_BYTES else host | {"cache_bytes": given.cache_bytes}
    having_cpu = [arch for arch, names in _CPUS.items() if given.cpu in names]
    wanted = given.triple or given.arch or (having_cpu[0] if len(having_cpu) == 1 else host["triple"])
    triple = _full_triple(wanted, host["triple"])
    known = _CPUS[_ARCHITECTURES[triple.partition("-")[0]]]
    if (triple, given.cpu) == (host["triple"], host["cpu"]):
        return {"triple": triple, "arch": "", "features": given.features or host["features"]}
    if given.cpu not in known:
        raise ValueError(f"unknown CPU {given.cpu!r} for {triple}; the CPUs are: {', '.join(filter(None, known))}")
    extra = given.features.split(",") if given.features else []
    if not all(re.fullmatch(r"[+-][\w.-]+", feature) for feature in extra):
        raise ValueError(f"features are listed as in '+avx2,+fma', but got {given.features!r}")
    implied = [f"+{feature}" for feature in known[given.cpu] if f"-{feature}" not in extra]
    return {"triple": triple, "arch": "", "features": ",".join(dict.fromkeys([*implied, *extra]))}


def _gpu_fields(arch: str) -> list[tuple[str, str]]:
    name = re.fullmatch(r"sm_(\d+)[af]?", arch)
    if name is None or (int(name[1]) < 100 and arch.replace("90a", "90") not in [f"sm_{known}" for known in _GPUS]):
        raise ValueError(f"unknown GPU architecture {arch!r}; use one from 'sm_53' on, such as 'sm_86' or 'sm_90a'")
    capability = int(name[1])
    cpu, version = arch if capability < 100 else "sm_90", _GPUS.get(capability, _NEWER_GPU)[0]
    return [("arch", arch), ("triple", "nvptx64-nvidia-cuda"), ("cpu", cpu), ("features", f"+ptx{version}")]


def _ask_driver(question: str, *arguments: object) -> bool:
    """Whether there is a GPU, and its driver has answered."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return not (driver.cuInit(0) or getattr(driver, question)(*arguments, 0))


def device_name() -> str:
    """The model of the first GPU, or nothing if there is none."""
    name = ctypes.create_string_buffer(256)
    return name.value.decode(errors="replace") if _ask_driver("cuDeviceGetName", name, len(name)) else ""


def _device_arch() -> str:
    """That of the first GPU, or nothing if there is none."""
    major, minor = ctypes.c_int(), ctypes.c_int()
    if not _ask_driver("cuDeviceComputeCapability", ctypes.byref(major), ctypes.byref(minor)):
        return ""
    return f"sm_{major.value}{minor.value}".replace("sm_90", "sm_90a")


@functools.cache
def _host_fields() -> dict[str, Any]:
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
        kibibytes = int(cache.read_text().strip().rstrip("K") or 0)  # some virtual machines do not say
        if kibibytes and cache.with_name("type").read_text().strip() != "Instruction":
            sizes[int(cache.with_name("level").read_text())] = kibibytes << 10
    return sizes[1], sizes[2], sizes[3]
