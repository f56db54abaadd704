"""The disk cache. An entry is plain bytes behind their checksum, so a damaged one is simply a miss."""

import contextlib
import hashlib
import os
from pathlib import Path

import platformdirs

from tcjit.errors import FileError, OptionsError
from tcjit.files import write_atomically

_DEFAULT_LIMIT_MIB = 1024
_CHECKSUM_BYTES = 32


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
    with contextlib.suppress(FileError):
        write_atomically(_folder() / key, _checksum(key, payload) + payload)
        evict(_limit_bytes())


def entries() -> list[tuple[Path, os.stat_result]]:
    """The most recently used first."""
    found = []
    for path in _folder().glob("*"):
        with contextlib.suppress(OSError):  # another process may be evicting
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime_ns)


def evict(limit_bytes: float) -> None:
    total = 0
    for path, status in entries():
        total += status.st_size
        if total > limit_bytes:
            with contextlib.suppress(OSError):
                path.unlink()


def _limit_bytes() -> float:
    text = os.environ.get("TCJIT_CACHE_MIB") or str(_DEFAULT_LIMIT_MIB)
    try:
        return float(text) * 2**20
    except ValueError:
        raise OptionsError(f"TCJIT_CACHE_MIB must be a number, not {text!r}") from None
