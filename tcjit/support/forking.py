"""Leaving a forked child nothing that is locked or half done, whatever the parent's other threads were doing."""

import _imp
import _thread  # `threading` would slow `import tcjit`
import contextlib
import functools
import gc
import os
import sys
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property  # noqa: TID251
else:

    class cached_property(functools.cached_property):  # noqa: TID251
        """As from Python 3.12: with no lock, which all instances would share and a child could inherit."""

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_POLL_S, _PATIENCE_S = 0.002, 60  # an import may itself be waiting for the thread that forks

# A fork waits for this. LLVM is not thread-safe, and no child could release the locks inside a compiler.
compiling = _thread.RLock()

_locks: weakref.WeakSet[_thread.LockType] = weakref.WeakSet()
_holds = 0
_inside_libraries: set[object] = set()


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Holds `compiling`, and pauses the collector.

    Compilers make objects by the million, and each of its passes would walk the user's framework too.
    """
    with compiling:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_enabled:
                gc.enable()


@contextlib.contextmanager
def delaying_forks() -> Iterator[None]:
    """For a library that several threads may be inside at once, but whose locks no child could release."""
    visit = object()
    try:
        with compiling:
            _inside_libraries.add(visit)
        yield
    finally:
        _inside_libraries.discard(visit)


def child_safe_lock() -> _thread.LockType:
    """A lock that a child finds open. What it guards must be usable at any moment, or else unused after a fork."""
    _locks.add(lock := _thread.allocate_lock())
    return lock


def _imports_for_us(frame: FrameType | None) -> bool:
    is_importing = False
    while frame and not (is_importing and frame.f_code.co_filename.startswith(_PACKAGE)):
        is_importing |= frame.f_code.co_filename == "<frozen importlib._bootstrap>"
        frame = frame.f_back
    return frame is not None


def _hold() -> None:
    """Waits until no other thread compiles, or imports something for tcjit, and lets none begin."""
    global _holds
    deadline, own = time.monotonic() + _PATIENCE_S, _thread.get_ident()
    while True:
        compiling.acquire()
        _imp.acquire_lock()
        _holds += 1
        others = (frame for thread, frame in sys._current_frames().items() if thread != own)
        if _holds > 1 or not (_inside_libraries or any(map(_imports_for_us, others))) or time.monotonic() > deadline:
            return
        _release()
        time.sleep(_POLL_S)


def _release() -> None:
    global _holds
    while _holds:
        _holds -= 1
        _imp.release_lock()
        compiling.release()


def _open_locks() -> None:
    for lock in filter(_thread.LockType.locked, _locks):
        lock.release()


@functools.cache
def precede_logging() -> None:
    """Later hooks run first. That of `logging` takes a lock which the threads that we wait for may need."""
    import logging  # noqa: F401

    os.register_at_fork(before=_hold)


os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
os.register_at_fork(after_in_child=_open_locks)
