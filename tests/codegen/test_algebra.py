"""Simplified index arithmetic has the values, the bounds and the multiples that it claims."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from tcjit.codegen.ir import algebra as al
from tcjit.codegen.ir.expr import INDEX, Var

TERMS = st.tuples(st.sampled_from([1, 1, 2, 3, 4, 8, 12]), st.integers(1, 4), st.sampled_from([1, 1, 1, -1, 2, 4, 6]))


@settings(max_examples=300)
@given(st.lists(TERMS, min_size=1, max_size=3), st.sampled_from([0, 0, 1, -4, 8]), st.sampled_from([2, 4, 6, 8, 16]))
def test_quotients_and_remainders(terms, constant, divisor):
    parts = [Var(INDEX, (), 0, step * count, step, f"v{at}") for at, (step, count, _) in enumerate(terms)]
    value = al.linear([(part, factor) for part, (*_, factor) in zip(parts, terms, strict=True)], constant)
    simplified = al.quotient(value, divisor), al.modulo(value, divisor)
    for point in product(*(range(0, each.hi + 1, each.multiple) for each in parts)):
        known = {part: al.const(at) for part, at in zip(parts, point, strict=True)}
        for found, wanted in zip(simplified, divmod(al.substitute(value, known).lo, divisor), strict=True):
            assert al.substitute(found, known) is al.const(wanted)
            assert found.lo <= wanted <= found.hi
            assert wanted % found.multiple == 0 if found.multiple else wanted == 0
