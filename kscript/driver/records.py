"""The tuning records: the fastest known trace for each kernel, machine, arrangement and sizes, in SQLite.

Every first call asks here, so with no records it costs one look at the disk and imports nothing.
"""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from kscript.runtime import cache
from kscript.target import Target, device_name

if TYPE_CHECKING:
    import sqlite3

    from kscript.driver.compiled import Compiled
    from kscript.driver.kernel import Kernel

FORMAT_VERSION = 1

_READ_SECONDS, _WRITE_SECONDS = 2.0, 60.0  # to wait for another process
_KEY = "name, machine, kernel, arrangement, sizes"
_FIELDS = f"{_KEY}, trace, choices, seconds, speedup"
_SCHEMA = f"CREATE TABLE IF NOT EXISTS records ({_FIELDS}, PRIMARY KEY ({_KEY}))"
_JSON_FIELDS = ("sizes", "choices")

_users: weakref.WeakValueDictionary[int, Compiled] = weakref.WeakValueDictionary()


class Record(NamedTuple):
    """`kernel` is a `fingerprint`, `trace` is JSON, and `choices` are the knobs that differ from the defaults."""

    name: str
    machine: str
    kernel: str
    arrangement: str
    sizes: dict[str, int]
    trace: str
    choices: dict[str, int]
    seconds: float
    speedup: float

    @classmethod
    def checked(cls, fields: Any) -> Record | None:
        """The record that a mapping from outside describes, if it is one."""
        if not isinstance(fields, dict) or fields.keys() != set(cls._fields):
            return None
        record = cls(**fields)
        texts, tables = (*record[:4], record.trace), (record.sizes, record.choices)
        is_sound = (
            all(isinstance(text, str) and not any("\ud800" <= char <= "\udfff" for char in text) for text in texts)
            and all(isinstance(table, dict) and all(type(n) is int for n in table.values()) for table in tables)
            and all(type(number) in (int, float) and 0 < number < 1e18 for number in (record.seconds, record.speedup))
        )
        return record if is_sound else None

    def __repr__(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        return f"<{self.name}({sizes}) on {self.machine}: {self.speedup:.2f}x the default>"


def path() -> str:
    """Each format has a file of its own, so that several releases can share the folder."""
    return os.path.join(cache.folder(), f"tuning-v{FORMAT_VERSION}.sqlite")


def machine_name(target: Target) -> str:
    """Timings compare only among machines for which this is the same."""
    if target.is_gpu:
        return f"{(target.kind == 'cuda' and device_name()) or target.kind}, {target.arch}"
    from kscript_cpu.threads import get_num_threads

    details = ascii((target.triple, sorted(target.features.split(",")), target.cache_bytes))
    return f"{target.cpu}-{hashlib.sha256(details.encode()).hexdigest()[:8]}, {get_num_threads()} threads"


def fingerprint(kernel: Kernel) -> str:
    """Unlike the digest, this stays the same when the kernel moves to another line, file or computer."""
    key = "fingerprint", kernel.digest
    if entry := cache.read(key):
        return str(entry[0]["fingerprint"])
    found = hashlib.sha256(kernel.script().encode()).hexdigest()
    cache.write(key, {"fingerprint": found})
    return found


def _decode(row: Iterable[Any]) -> Record | None:
    fields = dict(zip(Record._fields, row, strict=True))
    try:
        return Record.checked(fields | {name: json.loads(fields[name]) for name in _JSON_FIELDS})
    except (ValueError, TypeError, RecursionError):
        return None


def _encode(record: Record) -> list[Any]:
    fields = record._asdict()
    return list((fields | {name: json.dumps(fields[name], sort_keys=True) for name in _JSON_FIELDS}).values())


def select(**wanted: str) -> list[Record]:
    """The records with these fields. A file that cannot be read has none."""
    if not os.path.exists(path()):
        return []
    import sqlite3

    condition = " AND ".join(f"{field} = :{field}" for field in wanted) or "1"
    try:
        with closing(sqlite3.connect(path(), timeout=_READ_SECONDS)) as database:
            rows = database.execute(f"SELECT {_FIELDS} FROM records WHERE {condition} ORDER BY {_KEY}", wanted)
            return list(filter(None, map(_decode, rows)))
    except (sqlite3.Error, UnicodeDecodeError):  # SQLite's message may quote the damage
        return []


def subscribe(user: Compiled) -> None:
    _users[id(user)] = user


def announce() -> None:
    """Have this process's compiled kernels look for their records again."""
    if os.path.exists(path()):
        for reference in _users.valuerefs():
            if user := reference():
                user.review_records()


def improvements(kernel: Kernel, target: Target, arrangement: object) -> tuple[Record, ...]:
    """The records that plain calls use: those that beat the rules' own schedule."""
    if not os.path.exists(path()):
        return ()
    named = select(name=kernel.__name__, machine=machine_name(target), arrangement=json.dumps(arrangement))
    return tuple(record for record in named if record.speedup > 1 and record.kernel == fingerprint(kernel))


def _is_damaged() -> bool:
    import sqlite3

    try:
        with closing(sqlite3.connect(path(), timeout=_WRITE_SECONDS)) as database:
            database.execute(_SCHEMA)
            if database.execute("SELECT sql FROM sqlite_master").fetchone() != (_SCHEMA.replace(" IF NOT EXISTS", ""),):
                return True
            return bool(database.execute("PRAGMA integrity_check(1)").fetchone()[0] != "ok")
    except UnicodeDecodeError:
        return True
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF  # text that cannot be decoded has none
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return True
        raise


@contextmanager
def _transaction() -> Iterator[sqlite3.Connection]:
    """All of its changes happen or none, and one writer at a time. A damaged file is set aside first."""
    import fcntl
    import sqlite3

    cache.make_folder()
    with open(f"{path()}.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # or two writers could each set aside what the other has begun
        try:
            if _is_damaged():
                os.replace(path(), f"{path()}.damaged-{os.urandom(4).hex()}")
            with closing(sqlite3.connect(path(), timeout=_WRITE_SECONDS)) as database, database:
                database.execute(_SCHEMA)
                yield database
        except sqlite3.Error as error:
            raise OSError(f"cannot write the tuning records in {path()}: {error}") from None
    announce()


def store(records: Iterable[Record], beaten: str = "") -> int:
    """Add records and count them. One replaces another only with a larger speedup, or if that trace is `beaten`."""
    statement = f"""
        INSERT INTO records ({_FIELDS}) VALUES ({", ".join("?" * len(Record._fields))})
        ON CONFLICT ({_KEY}) DO UPDATE
        SET trace = excluded.trace, choices = excluded.choices, seconds = excluded.seconds, speedup = excluded.speedup
        WHERE excluded.speedup > speedup OR trace = ? OR typeof(speedup) NOT IN ('real', 'integer')
    """
    with _transaction() as database:
        return database.executemany(statement, ([*_encode(record), beaten] for record in records)).rowcount


def delete(kernel: Kernel | None) -> int:
    """Remove the records of one kernel or of all, and count them."""
    wanted = kernel and fingerprint(kernel)
    with _transaction() as database:
        return database.execute("DELETE FROM records WHERE kernel = coalesce(?, kernel)", [wanted]).rowcount
