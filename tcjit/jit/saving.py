"""Choosing the values that a forward pass keeps for its gradient: those that are small, and dear to compute again."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from math import prod

from tcjit.lang.binding import Bound
from tcjit.lang.gradient import worth_having
from tcjit.lang.program import Program, Statement
from tcjit.support.graph import walk

_LEAST_TERMS = 1 << 28  # some microseconds' worth; fewer do not repay a further array
_TERMS_FOR_A_STORE = 256  # that take about as long as writing one element and reading it back
_TERMS_FOR_A_LOAD = 32  # with fewer, the time goes on reading operands, which the gradient does anyway
_LEEWAY = 4


def values_to_save(bound: Bound, wrt: Sequence[str], guessed: Collection[str] = ()) -> tuple[int, ...]:
    """The numbers of their statements. The sizes in `guessed` may turn out far larger."""
    program = bound.program
    terms = list(map(bound.points, program.statements))
    if program.updated or any(each.loops for each in program.statements) or max(terms, default=0) < _LEAST_TERMS:
        return ()
    elements = {name: prod(bound.shape(name)) for name in program.tensors}
    largest, largest_result = (
        max(elements[name] for name in each) for each in (program.inputs + program.results, program.results)
    )
    # A matrix that is reduced along its rows, as attention's is, need never be stored.
    limits = {True: max(largest_result, largest // _LEEWAY), False: largest * _LEEWAY}
    reduced = _reduced_once(program, terms, elements)
    kept = {x for x in program.tensors if elements[x] <= limits[x in reduced] and _is_linear(bound, x, guessed)}
    kept.update(program.inputs)

    def recomputed_with(at: int) -> list[int]:
        sources = {read.tensor for read in program.statements[at].reads} - kept
        return [number for number, each in enumerate(program.statements[:at]) if each.target in sources]

    def pays(at: int, statement: Statement) -> bool:
        numbers = list(walk([at], recomputed_with))
        loaded = [elements[x.tensor] for each in numbers for x in program.statements[each].reads if x.tensor in kept]
        least = _TERMS_FOR_A_STORE * elements[statement.target], _TERMS_FOR_A_LOAD * max(loaded, default=0)
        return max(terms[each] for each in numbers) >= max(_LEAST_TERMS, *least)

    paying = [at for at, each in enumerate(program.statements) if each.target in kept and pays(at, each)]
    return worth_having(program, wrt, paying) if paying else ()


def _reduced_once(program: Program, terms: Sequence[int], elements: Mapping[str, int]) -> set[str]:
    """The tensors whose elements go into a reduction once each, directly or through elementwise statements."""
    found = set[str]()
    for statement, count in zip(program.statements[::-1], terms[::-1], strict=True):
        if statement.reduced or statement.target in found:
            found.update(read.tensor for read in statement.reads if elements[read.tensor] == count)
    return found


def _is_linear(bound: Bound, tensor: str, guessed: Collection[str]) -> bool:
    """Whether it grows with the guessed sizes no faster than some input or result."""

    def growth(name: str) -> Counter[str]:
        return Counter(x for dim in bound.program.tensors[name].box for x in dim.length.names if x in guessed)

    return any(growth(tensor) <= growth(name) for name in (*bound.program.inputs, *bound.program.results))
