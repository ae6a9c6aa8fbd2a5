"""The checksummed file that saved kernels and cache entries share. docs/shipping.md describes it."""

import hashlib
import itertools
import json
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from kscript.errors import FormatError

MAGIC = b"\x89kscript"
VERSION = 1

_PREFIX = struct.Struct("<8sI32s")  # the magic, the version, and the SHA-256 of all that follows
_LENGTH = struct.Struct("<Q")


def pack(header: Mapping[str, Any], blobs: Sequence[bytes] = ()) -> bytes:
    text = json.dumps({**header, "blobs": list(map(len, blobs))}).encode()
    rest = b"".join([_LENGTH.pack(len(text)), text, *blobs])
    return _PREFIX.pack(MAGIC, VERSION, hashlib.sha256(rest).digest()) + rest


def unpack(data: bytes, name: str) -> tuple[dict[str, Any], list[bytes]]:
    """The header and the blobs. `name` is what errors call the data."""
    if not data or not MAGIC.startswith(data[: len(MAGIC)]):
        raise FormatError(f"{name} is not a file that kscript saved")
    if len(data) < _PREFIX.size + _LENGTH.size:
        raise FormatError(f"{name} is cut short")
    _, version, checksum = _PREFIX.unpack_from(data)
    if version != VERSION:
        raise FormatError(f"{name} has format {version}, and this kscript reads format {VERSION}", hint="Upgrade it.")
    if hashlib.sha256(memoryview(data)[_PREFIX.size :]).digest() != checksum:
        raise FormatError(f"{name} is cut short or damaged: its checksum does not match")
    start = _PREFIX.size + _LENGTH.size
    stop = start + _LENGTH.unpack_from(data, _PREFIX.size)[0]
    try:
        header = json.loads(data[start:stop])
        ends = itertools.accumulate(header.pop("blobs"), initial=stop)
        return header, [data[first:last] for first, last in itertools.pairwise(ends)]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{name} has a header that cannot be read: {error}") from None
