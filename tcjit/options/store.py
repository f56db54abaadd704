"""The winners that every later process uses unasked: one options file for each program, in the cache folder."""

from collections.abc import Sequence
from pathlib import Path

from tcjit.errors import Error, TuningWarning
from tcjit.messages import warn
from tcjit.options.options import Options, as_options
from tcjit.options.winners import Winner
from tcjit.runtime import cache


def _folder() -> Path:
    return cache.root() / "tuned"


def files() -> list[Path]:
    return sorted(_folder().glob("*.yaml"))


def path_of(fingerprint: str) -> Path:
    return _folder() / f"{fingerprint}.yaml"


def winners_in(path: Path) -> list[Winner]:
    try:
        return as_options(path).tuned if path.is_file() else []
    except (Error, OSError) as failure:
        warn(f"stored tuning results are ignored: {failure}", TuningWarning)
        return []


def remember(fingerprint: str, winners: Sequence[Winner]) -> Path | None:
    options = Options()
    options.tuned = list(winners)
    try:
        options.save(path_of(fingerprint))
    except (Error, OSError) as failure:
        warn(f"later processes will not find this tuning result: {failure}", TuningWarning)
        return None
    return path_of(fingerprint)
