"""The disk cache. Whatever goes wrong with it, an entry is simply missing."""

import functools
import hashlib
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import llvmlite
import numpy as np

from kscript.errors import FormatError
from kscript.runtime import container
from kscript.runtime.files import replace_file

MAX_BYTES = 256 << 20

_SHARDS = 128  # each is trimmed by itself, so that a write looks at few files however full the cache is
_BLOCK_BYTES = 4096
_COMPILER_PACKAGES = ("kscript", "kscript_llvm", "kscript_cpu", "kscript_cuda")


@functools.cache
def compiler_version() -> str:
    """A digest of the compiler's source, so that even an edited checkout never runs another's code."""
    digest = hashlib.sha256()
    for spec in filter(None, map(importlib.util.find_spec, _COMPILER_PACKAGES)):
        for folder, subfolders, names in os.walk(os.path.dirname(spec.origin or "")):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".pyc")):
                    with open(os.path.join(folder, name), "rb", buffering=0) as file:
                        digest.update(file.read())
    return digest.hexdigest()


def folder() -> str:
    """Where this user's entries are."""
    root = os.environ.get("KSCRIPT_CACHE_DIR")
    if not root:
        import platformdirs

        root = platformdirs.user_cache_dir("kscript")
    return os.path.join(os.path.expanduser(root), f"user-{os.geteuid()}")


def make_folder() -> None:
    for level in (os.path.dirname(folder()), folder()):
        os.makedirs(level, 0o700, exist_ok=True)


def _locate(key: object) -> tuple[str, str]:
    """The digest that names an entry, and its path."""
    versions = compiler_version(), llvmlite.__version__, np.__version__, sys.version_info[:2]
    digest = hashlib.sha256(ascii((versions, key)).encode()).hexdigest()
    return digest, os.path.join(folder(), f"{int(digest[:4], 16) % _SHARDS:02x}", digest)


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def read(key: object) -> tuple[dict[str, Any], list[bytes]] | None:
    """`key` is anything whose `repr` tells it from all others, in every process."""
    with suppress(OSError, FormatError):
        digest, path = _locate(key)
        with open(path, "rb") as file:
            # An entry is code that will run, so one that someone else could have written does not count.
            if _is_private(os.fstat(file.fileno())) and _is_private(os.stat(folder())):
                header, blobs = container.unpack(file.read(), path)
                if header.pop("key", None) == digest:
                    with suppress(OSError):
                        os.utime(file.fileno())
                    return header, blobs
    return None


def write(key: object, header: Mapping[str, Any], blobs: Sequence[bytes] = ()) -> None:
    with suppress(OSError):
        digest, path = _locate(key)
        shard = os.path.dirname(path)
        make_folder()
        os.makedirs(shard, 0o700, exist_ok=True)
        if _is_private(os.stat(folder())):
            replace_file(path, [container.pack({**header, "key": digest}, blobs)], durable=False, mode=0o600)
            _trim(shard)


def _trim(shard: str) -> None:
    """Drop the entries that were used longest ago."""
    entries = []
    for entry in os.scandir(shard):
        with suppress(FileNotFoundError):  # another process was first
            entries.append((entry.stat().st_mtime_ns, entry.stat().st_size + _BLOCK_BYTES, entry.path))
    room = MAX_BYTES // _SHARDS
    for rank, (_, size, path) in enumerate(sorted(entries, reverse=True)):
        room -= size
        if room < 0 and rank:
            with suppress(FileNotFoundError):
                os.unlink(path)
