"""MatMul, Gemm and Einsum."""

import numpy as np
import pytest

from tests.support.operators import agrees, floats, integers, refuses, result


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 0), (0, 3)), ((0, 3), (3, 2))]
)
def test_matmul_follows_numpy(run, a, b):
    a, b = floats(*a), floats(*b, seed=1)
    np.testing.assert_allclose(result(run, "MatMul", [a, b]), a @ b, atol=1e-5, strict=True)


def test_integer_matmuls_are_exact(run):
    a, b = integers(-(2**28), 2**28, 3, 4), integers(-(2**28), 2**28, 4, 2)
    np.testing.assert_array_equal(result(run, "Gemm", [a, b, b[0]], alpha=2.0, beta=-1.0), 2 * a @ b - b[0])


def test_gemm_ignores_c_when_beta_is_zero(run):
    agrees(run, "Gemm", [floats(2, 3), floats(4, 3), np.full(4, np.nan, np.float32)], beta=0.0, transB=1)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("ij,kl,jk", [(2, 3), (4, 5), (3, 4)]),
        ("...ij,...jk->...ik", [(2, 1, 3, 4), (5, 4, 2)]),
        ("i...j,j->...i", [(2, 3, 4, 5), (5,)]),
        ("iii->i", [(3, 3, 3)]),
        ("iji,j", [(3, 2, 3), (2,)]),
        ("bA", [(2, 3)]),
        ("i,j->ji", [(2,), (3,)]),
        ("ij,ij->i", [(2, 1), (2, 3)]),
        ("ab,cd->a", [(2, 3), (4, 1)]),
        (",i->i", [(), (3,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
        ("ij,jk->ik", [(1, 1), (1, 1)]),
    ],
)
def test_einsum_follows_numpy(run, equation, shapes):
    inputs = [floats(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected = np.asarray(np.einsum(equation, *inputs))
    np.testing.assert_allclose(result(run, "Einsum", inputs, equation=equation), expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("tokens", [1, 9])
def test_grouped_matmul_with_few_and_many_selections(run, tokens):
    x, weights, indices = floats(tokens, 3), floats(4, 5, 3), integers(0, 4, tokens, 2)
    y = result(run, "GroupedMatMul", [x, weights, indices], transB=1, opset=29)
    np.testing.assert_allclose(y, np.einsum("mk,msnk->msn", x, weights[indices]), atol=1e-5)


def test_bad_operands_are_named():
    a, b = floats(2, 3), floats(4, 5)
    refuses("[2, 3] and [4, 5]", "MatMul", [a, b])
    refuses("C has shape [3, 2, 2]", "Gemm", [a, a, floats(3, 2, 2)], transB=1)
    refuses("label 'j' stands for sizes 3 and 4", "Einsum", [a, b], equation="ij,jk")
    refuses("is malformed", "Einsum", [a], equation="i.j")
    refuses("1 terms for 2 inputs", "Einsum", [a, b], equation="ij")
    refuses("one that no input has", "Einsum", [a], equation="ij->k")
    refuses("does not fit", "Einsum", [a], equation="ijk")
