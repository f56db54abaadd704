"""Reading text as editors save it, and writing files that are never seen half-written, one writer at a time."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tcjit.errors import FileError
from tcjit.support.messages import format_bytes

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 16 << 20

_ENCODINGS = "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252".split()
_LOCK_WAIT_S = 60
_LOCK_NAME_LENGTH = 60  # characters of the file's name, so that the lock's name fits in 255 bytes


def read_text(path: StrPath) -> str:
    import chardet

    if not isinstance(path, str | os.PathLike):
        raise FileError(f"expected the path of a file, not {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, ValueError) as failure:
        raise unreadable(path, failure) from None
    if len(data) > MAX_TEXT_BYTES:
        raise FileError(f"cannot read {path}: it is too long, and the limit is {format_bytes(MAX_TEXT_BYTES)}")
    encoding = chardet.detect(data, max_bytes=MAX_TEXT_BYTES, include_encodings=_ENCODINGS)["encoding"]
    text = data.decode(encoding or "utf-8", "replace")  # the parsers point out what is wrong with binary data
    return text.removeprefix("ï»¿").replace("\r\n", "\n").replace("\r", "\n")


def unreadable(path: StrPath, failure: Exception, hint: str = "") -> FileError:
    message = f"cannot read {path}: {getattr(failure, 'strerror', None) or failure}"
    return FileError(f"{message}; {hint}" if hint else message)


def check_writable(path: StrPath) -> None:
    """Raises unless the file can be written, so that this is known before long work and not after it."""
    target = Path(os.path.realpath(path))
    try:
        folder = next((parent for parent in target.parents if parent.exists()), Path("/"))
        is_writable = not target.is_dir() and folder.is_dir() and os.access(folder, os.W_OK)
    except OSError as failure:
        raise FileError(f"cannot write {path}: {failure.strerror}") from None
    if not is_writable:
        raise FileError(f"cannot write {path}: it is a folder, or its folder cannot be written")


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """The lock is beside the real file, since that folder is all that other jobs, users and machines share.

    Its empty file stays, since deleting it would let in two writers. The system frees it when its holder dies.
    """
    from filelock import FileLock, Timeout

    target = Path(os.path.realpath(path))
    lock = target.parent / f".{target.name[:_LOCK_NAME_LENGTH]}.lock"
    with ExitStack() as stack:
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(lock, timeout=_LOCK_WAIT_S, mode=0o666))
        except Timeout:
            raise FileError(f"cannot write {path}: another process has held it for {_LOCK_WAIT_S} s") from None
        except (OSError, NotImplementedError) as failure:  # the second from a file system with no locks
            reason = getattr(failure, "strerror", None) or failure
            raise FileError(f"cannot write {path}: {reason}, for its lock {lock}") from None
        yield


def write_atomically(path: StrPath, data: bytes) -> None:
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(data)
            if target.exists():
                shutil.copymode(target, draft)
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as failure:
        raise FileError(f"cannot write {path}: {failure.strerror}") from None
