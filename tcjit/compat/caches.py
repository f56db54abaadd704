"""Tuning results under the file names that upstream's scripts expect. The files are tcjit's YAML."""

import os
import re
from pathlib import Path

from tcjit.errors import FileError, TuningWarning
from tcjit.options.options import Options, as_options, cache_file
from tcjit.support.files import StrPath, write_atomically
from tcjit.support.messages import warn

_BINARY = re.compile(rb"[\x00-\x08\x0e-\x1f]")


def _is_upstreams(path: StrPath) -> bool:
    """Its protocol buffers are full of control characters, which YAML forbids."""
    try:
        return _BINARY.search(Path(path).read_bytes()) is not None
    except OSError:
        return False


def _own(path: StrPath) -> Path:
    """Where tcjit keeps what a script believes to be at `path`."""
    if not _is_upstreams(path):
        return Path(path)
    warn(f"{path} is a cache of Tensor Comprehensions' own compiler; tcjit uses {path}.yaml instead", TuningWarning)
    return Path(f"{os.fspath(path)}.yaml")


def load(path: StrPath) -> Options:
    """Empty if there is no such file."""
    return as_options(own) if (own := _own(path)).exists() else Options()


def store(path: StrPath, options: Options) -> None:
    options.save(_own(path))


def load_prefix(prefix: StrPath) -> Options:
    """It also finds what tcjit's own `cache=` wrote."""
    return load(cache_file(prefix)).updated_with(load(f"{os.fspath(prefix)}.options"))


def store_prefix(prefix: StrPath, options: Options, source: str) -> None:
    prefix = os.fspath(prefix)
    if cache_file(prefix) == Path(prefix):
        store(prefix, options)
        return
    store(f"{prefix}.options", options)
    if not _is_upstreams(f"{prefix}.cuda"):
        write_atomically(f"{prefix}.cuda", source.encode())


def decode(path: StrPath) -> None:
    """Writes a readable copy to `path.decoded`."""
    if not os.path.exists(path):
        raise FileError(f"cannot read {path}: there is no such file")
    write_atomically(f"{os.fspath(path)}.decoded", str(load(path)).encode())
