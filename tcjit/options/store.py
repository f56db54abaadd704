"""The winners that every later process uses unasked: one options file for each program, in the cache folder."""

import uuid
from collections.abc import Sequence
from pathlib import Path

from tcjit.codegen.schedule import Schedule
from tcjit.errors import Error, TuningWarning
from tcjit.options.options import Options, as_options
from tcjit.options.winners import Winner
from tcjit.runtime.binaries import cache
from tcjit.support.files import locked
from tcjit.support.messages import warn


def _folder() -> Path:
    return cache.root() / "tuned"


def files() -> list[Path]:
    return sorted(_folder().glob("*.yaml"))


def path_of(fingerprint: str, pins: Schedule | None = None) -> Path:
    """What wins under pins need not beat even the default without them, so it is kept apart."""
    suffix = f"-{cache.key_of(sorted(pins.items()))[:8]}" if pins else ""
    return _folder() / f"{fingerprint}{suffix}.yaml"


def winners_in(path: Path) -> list[Winner]:
    try:
        return as_options(path).tuned if path.is_file() else []
    except (Error, OSError) as failure:
        warn(f"stored tuning results are ignored: {failure}", TuningWarning)
        return []


def remember(path: Path, winners: Sequence[Winner]) -> Path | None:
    options = Options()
    options.tuned = list(winners)
    try:
        _set_aside_if_damaged(path)
        options.save(path)
    except (Error, OSError) as failure:
        warn(f"later processes will not find this tuning result: {failure}", TuningWarning)
        return None
    return path


def _set_aside_if_damaged(path: Path) -> None:
    with locked(path):  # or another writer's fresh file could be moved
        try:
            if path.exists():
                as_options(path)
        except Error as damage:
            aside = path.rename(path.with_suffix(f".{uuid.uuid4().hex[:8]}.damaged"))
            warn(f"a damaged file of tuning results was set aside as {aside}: {damage}", TuningWarning)
