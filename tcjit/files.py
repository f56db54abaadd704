"""Reading text as editors save it, and writing files that are never seen half-written."""

import codecs
import os
import shutil
import uuid
from pathlib import Path

from tcjit.errors import FileError

StrPath = str | os.PathLike[str]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: StrPath) -> str:
    try:
        data = Path(path).read_bytes()
    except OSError as failure:
        raise FileError(f"cannot read {path}: {failure.strerror}") from None
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("latin-1")  # only comments may hold anything but ASCII
    return text.replace("\r\n", "\n").replace("\r", "\n")


def check_writable(path: StrPath) -> None:
    """For finding out before long work, not after it."""
    folder = next((parent for parent in Path(os.path.realpath(path)).parents if parent.exists()), Path("/"))
    if os.path.isdir(path) or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise FileError(f"cannot write {path}: it is a folder, or its folder cannot be written")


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
