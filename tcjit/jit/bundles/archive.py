"""A bundle's container. In every version it is a signature, a SHA-256 of the rest, the version, and a ZIP archive."""

import hashlib
import io
import os
import zipfile
from collections.abc import Mapping

from tcjit.errors import FileError
from tcjit.support.files import StrPath, unreadable
from tcjit.support.messages import format_bytes

VERSION = 1
SUFFIX = ".tcb"
MAX_BYTES = 1 << 30  # of the file, and of what it unpacks to

_SIGNATURE = b"\x89TCB\r\n\x1a\n"  # as in PNG, a transfer in text mode changes it
_CHECKED_FROM, _VERSION_BYTES = len(_SIGNATURE) + 32, 4
_TOO_LARGE = f"it is too large, and the limit is {format_bytes(MAX_BYTES)}"


def is_bundle(path: StrPath) -> bool:
    """By its name or its signature. A pipe is not looked into, since that would use up its text."""
    if not isinstance(path, str | os.PathLike):
        return False
    try:
        if not os.fsdecode(path).endswith(SUFFIX) and os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(len(_SIGNATURE)) == _SIGNATURE
    except OSError:
        return False
    return os.fsdecode(path).endswith(SUFFIX)


def read(path: StrPath) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise ValueError(_TOO_LARGE)
            start = file.read(len(_SIGNATURE))
            return start + file.read() if start == _SIGNATURE else start
    except (OSError, ValueError) as failure:
        raise unreadable(path, failure) from None


def pack(members: Mapping[str, bytes], path: StrPath) -> bytes:
    if sum(map(len, members.values())) > MAX_BYTES:
        raise FileError(f"cannot write {path}: {_TOO_LARGE}")
    with zipfile.ZipFile(body := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)  # with no date, so that it repeats
    checked = VERSION.to_bytes(_VERSION_BYTES, "little") + body.getvalue()
    return _SIGNATURE + hashlib.sha256(checked).digest() + checked


def unpack(data: bytes, path: StrPath) -> dict[str, bytes]:
    if not data.startswith(_SIGNATURE):
        raise FileError(f"cannot read {path}: it is damaged, or is not a bundle that 'tcjit export' wrote")
    checked = data[_CHECKED_FROM:]
    if hashlib.sha256(checked).digest() != data[len(_SIGNATURE) : _CHECKED_FROM]:
        raise FileError(f"cannot read {path}: it is damaged or cut short, since its checksum is wrong; copy it again")
    if (version := int.from_bytes(checked[:_VERSION_BYTES], "little")) > VERSION:
        raise FileError(
            f"cannot read {path}: it has format version {version}, and this tcjit reads up to {VERSION}; upgrade tcjit"
        )
    with zipfile.ZipFile(io.BytesIO(checked[_VERSION_BYTES:])) as archive:
        if sum(each.file_size for each in archive.infolist()) > MAX_BYTES:
            raise FileError(f"cannot read {path}: {_TOO_LARGE}")
        return {name: archive.read(name) for name in archive.namelist()}
