"""What `random` gives, in NumPy. It is Philox-4x32-10, of Salmon, Moraes, Dror and Shaw (2011).

The seed is the key, and the last two arguments are the counter. The last is first divided by four, and its remainder
picks one of the four words. Earlier arguments are taken in pairs, each of which turns the key into another.
"""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from tcjit.lang.dtypes import Array

T = TypeVar("T")

ROUNDS = 10
MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
FRACTION_BITS = 24

_HALF, _LOW = np.uint64(32), np.uint64(2**32 - 1)


def in_pairs(arguments: Sequence[T], filler: T) -> list[tuple[T, T]]:
    """The filler, which is -1, goes in front."""
    filled = [filler] * (len(arguments) % 2 if arguments else 2) + list(arguments)
    return list(zip(filled[::2], filled[1::2], strict=True))


def words(key: Array, high: Array, low: Array) -> list[Array]:
    """The four words for a 64-bit key and the two halves of a counter, each in a uint64."""
    key, high, low = (np.asarray(each).astype(np.uint64) for each in (key, high, low))
    state = [low & _LOW, low >> _HALF, high & _LOW, high >> _HALF]
    for done in range(ROUNDS):
        keys = [part + np.uint64(done * step) & _LOW for part, step in zip((key, key >> _HALF), KEY_STEPS, strict=True)]
        first, second = (word * np.uint64(factor) for word, factor in zip(state[::2], MULTIPLIERS, strict=True))
        state = [second >> _HALF ^ state[1] ^ keys[0], second & _LOW, first >> _HALF ^ state[3] ^ keys[1], first & _LOW]
    return state


def next_key(key: Array, high: Array, low: Array) -> Array:
    first, second, *_ = words(key, high, low)
    return np.asarray(first | second << _HALF)


def word(key: Array, high: Array, last: Array) -> Array:
    last = np.asarray(last).astype(np.uint64)
    return np.asarray(np.choose((last & np.uint64(3)).astype(np.intp), words(key, high, last >> np.uint64(2))))


def uniform(key: Array, *arguments: Array) -> Array:
    *earlier, last = in_pairs(arguments, np.array(-1))
    for pair in earlier:
        key = next_key(key, *pair)
    return np.asarray((word(key, *last) >> np.uint64(32 - FRACTION_BITS)) * 2.0**-FRACTION_BITS)
