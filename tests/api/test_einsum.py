import numpy as np
import pytest

import tcjit as tc
from tcjit.codegen.planner.workspace import workspace
from tests.harness.cases import H100, choose, plan_for

rng = np.random.default_rng(0)
CASES = [
    ("bij,bjk->bik", [(2, 3, 4), (2, 4, 5)]),
    ("ij, jk", [(3, 4), (4, 5)]),
    ("ba", [(3, 4)]),
    ("aB", [(3, 4)]),
    ("ii", [(4, 4)]),
    ("iji->ji", [(3, 2, 3)]),
    ("ij->", [(3, 4)]),
    ("i,j", [(3,), (4,)]),
    (",i", [(), (4,)]),
    ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
    ("i...j,j", [(3, 2, 5, 4), (4,)]),
    ("...,...", [(3, 1), (4,)]),
    ("ij,ij->i", [(3, 1), (3, 4)]),
    ("ij,ij->j", [(1, 1), (1, 4)]),
    ("ij,jk->ik", [(3, 0), (0, 2)]),
    ("ij,jk,kl->il", [(9, 2), (2, 9), (9, 3)]),
    ("ab,cd,bc,e,da->e", [(2, 3), (4, 5), (3, 1), (6,), (5, 2)]),
]


def integers(shapes, dtype=np.float32):
    return [np.asarray(rng.integers(-4, 5, shape)).astype(dtype) for shape in shapes]


@pytest.mark.parametrize(("subscripts", "shapes"), CASES)
def test_the_program_means_what_numpy_computes(subscripts, shapes):
    operands = integers(shapes)
    got = tc.einsum_kernel(subscripts, *operands).reference(*operands)
    np.testing.assert_array_equal(got, np.einsum(subscripts, *operands), strict=True)


@pytest.mark.parametrize(("subscripts", "shapes"), [CASES[0], CASES[9], CASES[-2]])
def test_it_runs(subscripts, shapes, device):
    operands = integers(shapes)
    np.testing.assert_array_equal(tc.einsum(subscripts, *operands, device=device), np.einsum(subscripts, *operands))


def test_labels_as_lists_and_out():
    a, b, out = integers([(2, 3, 4), (2, 4, 5), (2, 3, 5)])
    assert tc.einsum(a, [..., 0, 30], b, [..., 30, 2], [..., 0, 2], out=out, optimize=True) is out
    np.testing.assert_array_equal(out, a @ b)


@pytest.mark.parametrize(
    ("operands", "dtype"),
    [
        ([np.int8([100, 100]), np.int8([1, 1]), np.int8(2)], np.int8),
        ([np.int8([100, 100]), np.int8([2, 2]), np.array(0.5)], np.float64),
        ([np.float16([1, 2]), np.float16([3, 4]), 0.5], np.float16),
        ([np.array([True, True]), np.array([False, True]), True], bool),
    ],
)
def test_every_step_has_the_type_of_the_result(operands, dtype):
    expected = np.einsum("i,i,", *(np.asarray(each).astype(dtype) for each in operands))
    np.testing.assert_array_equal(tc.einsum_kernel("i,i,", *operands).reference(*operands), expected, strict=True)


def test_the_order_keeps_intermediates_small():
    operands = [np.broadcast_to(np.float32(0), shape) for shape in [(4096, 4096), (4096, 4096), (4096,)]]
    plan = plan_for(tc.einsum_kernel("ij,jk,k->i", *operands), [each.shape for each in operands], H100)
    assert workspace(plan, plan.lower(choose(plan)))[1] < 4096**2 / 8


def test_dynamic_letters_share_a_kernel():
    for rows in range(5, 9):
        a, b = integers([(rows, 3), (3, 2)])
        np.testing.assert_array_equal(tc.einsum("ij,jk", a, b, dynamic="i"), a @ b)
    assert len(tc.einsum_kernel("ij,jk", a, b, dynamic=("len_i",)).__tcjit__.compiler.executables) == 1


@pytest.mark.parametrize(
    ("subscripts", "shapes", "words"),
    [
        ("ij,jk", [(2, 3)], "2 terms, but 1 operand"),
        ("ij", [(2, 3, 4)], "does not fit rank 3"),
        ("i1", [(2, 3)], "must be letters"),
        ("...i...", [(2, 3)], "at most one"),
        ("ij->ii", [(2, 3)], "'i' twice"),
        ("ij->k", [(2, 3)], "'k' but no operand"),
        ("...i->i", [(2, 3)], "needs '...'"),
        ("ij,jk", [(2, 3), (4, 5)], "'j' has length 3, but 4 in operand 1"),
        ("ii", [(1, 3)], "'i' has length 1, but 3"),
        ("...,...", [(2,), (3,)], "'...' has length 2, but 3"),
    ],
)
def test_what_numpy_refuses_is_explained(subscripts, shapes, words):
    with pytest.raises(ValueError, match=r"."):
        np.einsum(subscripts, *integers(shapes))
    with pytest.raises(ValueError, match=words) as caught:
        tc.einsum(subscripts, *integers(shapes))
    assert isinstance(caught.value, tc.Error)


def test_dtype_and_a_wider_out_set_the_type_of_the_sum():
    a, b = np.float32([2**24, 1]), np.ones(2, np.float32)
    assert tc.einsum("i,i->", a, b, dtype=np.float64) == 2**24 + 1
    assert tc.einsum("i,i->", a, b, out=np.zeros((), np.float64)) == 2**24 + 1
    assert tc.einsum("i,i->", a, b).dtype == np.float32
    x = np.full((2, 2), 100, np.int8)
    np.testing.assert_array_equal(tc.einsum("ij,jk,kl->il", x, x, x, dtype="int32"), np.full((2, 2), 4_000_000))
    np.testing.assert_array_equal(tc.einsum("ij,jk->ik", x, x, out=np.zeros((2, 2), np.int64)), 20_000)
    assert tc.einsum("i->", np.ones(3, bool), dtype=int) == 3


@pytest.mark.parametrize("dtype", [np.int32, np.float16, "complex256", "a type", 3])
def test_a_dtype_that_would_lose_the_operands_is_refused(dtype):
    with pytest.raises(tc.ArgumentError, match="dtype"):
        tc.einsum("i->", np.ones(2, np.float32), dtype=dtype)


@pytest.mark.parametrize("types", [("u1", "i1"), ("i1", "u2"), ("u4", "i4"), ("u8", "i8"), ("u1", "i1", "u2")], ids=str)
def test_signed_with_unsigned_gives_numpys_type(types):
    arrays = [np.array([np.iinfo(each).max, np.iinfo(each).min // 2 + 1], each) for each in types]
    subscripts = ",".join("i" * len(types)) + "->i"
    np.testing.assert_array_equal(tc.einsum(subscripts, *arrays), np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.parametrize("subscripts", ["i,i,i->", "i,j,j->", "j,j,i->"])
def test_steps_do_not_overflow_16_bits(subscripts):
    large, small = np.full(4, 512, np.float16), np.full(4, 2**-10, np.float16)
    for arrays in ([large, large, small], [small, large, large]):
        wanted = np.einsum(subscripts, *(each.astype(float) for each in arrays))
        assert tc.einsum(subscripts, *arrays) == wanted
