"""Writing a file so that a reader finds either the old contents or the new."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


def replace_file(path: FilePath, chunks: Iterable[bytes | memoryview], durable: bool = True, mode: int = 0o666) -> None:
    """With `durable`, that holds after a power cut too. A link is followed, and an old file's permissions stay."""
    final = os.path.realpath(path)
    if os.path.exists(final) and not os.path.isfile(final):
        raise (IsADirectoryError if os.path.isdir(final) else OSError)(f"{os.fspath(path)} is not a regular file")
    partial = os.path.join(os.path.dirname(final), f".{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            with suppress(FileNotFoundError):
                os.chmod(partial, os.stat(final).st_mode & mode)
            file.writelines(chunks)
            file.flush()
            if durable:
                os.fsync(file.fileno())
        os.replace(partial, final)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(partial)
