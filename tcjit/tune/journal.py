"""What an unfinished run has measured, a line for each candidate, so that a rerun goes on from there."""

import contextlib
import json
from pathlib import Path

from tcjit.codegen.schedule import Schedule
from tcjit.runtime.binaries import cache
from tcjit.tune.task import Record


def _folder() -> Path:
    return cache.root() / "unfinished"


def files() -> list[Path]:
    return sorted(_folder().glob("*.jsonl"))


def path_of(*identity: object) -> Path:
    return _folder() / f"{cache.key_of(*identity)}.jsonl"


def append(path: Path, record: Record) -> None:
    """Does nothing where the cache cannot be written. The line break comes first, in case the last line was cut."""
    line = json.dumps([record.family, record.schedule.to_nested(), record.time_us, record.cause])
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") as file:
            file.write(f"\n{line}")


def read(path: Path) -> list[Record]:
    """The latest record of each candidate. Damaged lines are left out."""
    records = {}
    with contextlib.suppress(OSError):
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                family, nested, time_us, cause = json.loads(line)
                record = Record(family, Schedule.from_nested(nested), None if cause else float(time_us), cause)
                records[family, record.schedule] = record
    return list(records.values())


def discard(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
