"""The disk cache. An entry is plain bytes behind their checksum, so a damaged one is simply a miss."""

import contextlib
import hashlib
import math
import os
from pathlib import Path

import platformdirs

from tcjit.errors import OptionsError
from tcjit.support.files import write_atomically
from tcjit.support.integers import ceil_div

_DEFAULT_LIMIT_MIB = 1024
_CHECKSUM_BYTES = 32
_KEPT_SHARE = 0.9  # of the limit, so that many writes pass before the next eviction


def root() -> Path:
    return Path(os.environ.get("TCJIT_CACHE_DIR") or platformdirs.user_cache_dir("tcjit")).expanduser()


def _folder() -> Path:
    return root() / "compiled"


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def get(key: str) -> bytes | None:
    path = _folder() / key
    try:
        data = path.read_bytes()
    except OSError:
        return None
    payload = data[_CHECKSUM_BYTES:]
    if data[:_CHECKSUM_BYTES] != _checksum(key, payload):
        return None
    with contextlib.suppress(OSError):
        path.touch()  # eviction goes by last use
    return payload


def put(key: str, payload: bytes) -> None:
    """Does nothing where the cache cannot be written."""
    with contextlib.suppress(OSError):
        write_atomically(_folder() / key, data := _checksum(key, payload) + payload)
        limit_kib = _limit_mib() * 1024
        if _counted(ceil_div(len(data), 1024)) >= limit_kib:
            _evict(limit_kib * _KEPT_SHARE)


def entries() -> list[tuple[Path, os.stat_result]]:
    """The most recently used first."""
    found = []
    for path in _folder().glob("*"):
        with contextlib.suppress(OSError):  # another process may be evicting
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)


def _tally() -> Path:
    """Its length is the KiB in the cache, or a little more. Processes can add to a length without a lock."""
    return root() / "compiled.tally"


def _counted(kib: int) -> float:
    """The tally with these added, or infinity if there is none."""
    try:
        with open(os.open(_tally(), os.O_WRONLY | os.O_APPEND), "ab", buffering=0) as tally:
            tally.write(bytes(kib))
            return tally.tell()
    except OSError:
        return math.inf


def _evict(limit_kib: float) -> None:
    total = kept = 0
    for path, status in entries():
        total += ceil_div(status.st_size, 1024)
        if total > limit_kib:
            with contextlib.suppress(OSError):
                path.unlink()
        else:
            kept = total
    write_atomically(_tally(), bytes(kept))


def _limit_mib() -> float:
    text = os.environ.get("TCJIT_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    try:
        return float(text)
    except ValueError:
        raise OptionsError(f"TCJIT_CACHE_MIB must be a number, not {text!r}") from None
