"""The standard's functions against array-api-strict. `tests/libraries/test_array_api.py` runs all on the device."""

import inspect
import itertools

import array_api_strict as strict
import numpy as np
import pytest

import vkinfer
from tests.support.numbers import skip_without_float64
from tests.tensors.standard.cases import CASES, SPECIAL, Draw, adjoint, assert_same, check, function_of
from tests.tensors.support import by_reference, folded, folding
from vkinfer import array_api as xp

ONLY_STRICT = {"Device", "ArrayAPIStrictFlags", "__version__", *[name for name in strict.__all__ if "_flags" in name]}
NAMES = [
    *[name for name in strict.__all__ if name not in ONLY_STRICT],
    *[f"linalg.{name}" for name in {*strict.linalg.__all__, "eig", "eigvals"}],
    *[f"fft.{name}" for name in strict.fft.__all__],
]


def parameters(function):
    return [(p.name, p.kind) for p in inspect.signature(function).parameters.values()]


def test_every_function_has_the_standards_signature_and_a_case():
    assert xp.__array_api_version__ == strict.__array_api_version__
    for name in NAMES:
        ours, theirs = function_of(xp, name), function_of(strict, name)
        if inspect.isfunction(theirs) and name != "__array_namespace_info__":
            assert (name, parameters(ours), name in CASES) == (name, parameters(theirs), True)


@pytest.mark.parametrize("name", CASES)
def test_formulas_agree_with_array_api_strict(name):
    with folding():
        for seed in range(3 if name in ("linalg.eig", "linalg.eigvals") else 10):
            check(name, seed, folded)


ON_THE_DEVICE = "copysign nextafter searchsorted isin unique_all tril roll pow:complex fft.rfft fft.irfftn"
ON_THE_DEVICE += " linalg.solve linalg.cholesky linalg.qr"


@pytest.mark.slow
@pytest.mark.parametrize("name", ON_THE_DEVICE.split())
def test_functions_on_the_device(device, name):
    for argument in CASES[name](Draw(name, 1))[0]:
        if isinstance(argument, np.ndarray):
            skip_without_float64(device, argument.real.dtype)
    check(name, 1, vkinfer.Tensor.numpy)


@pytest.mark.parametrize(
    "name",
    ["abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "exp", "log", "sin", "sqrt", "tanh"],
)
def test_complex_functions_at_branch_cuts_infinities_and_extremes(name):
    parts = [*SPECIAL, 1e-30, -1e30]
    z = np.complex64([complex(x, y) for x, y in itertools.product(parts, parts)])
    z = z[(abs(z.imag) < 1e30) | (name not in ("cos", "sin"))]
    with np.errstate(all="ignore"):
        expected = np.from_dlpack(getattr(strict, name)(strict.asarray(z)))
    for ours, theirs in zip(by_reference(getattr(xp, name), z), expected, strict=True):
        assert_same(np.asarray(ours), np.asarray(theirs))


HARD_MATRICES = {
    "zero": np.zeros((3, 3)),
    "ones": np.ones((5, 5)),
    "cycle": np.roll(np.eye(4), 1, 0),
    "Jordan block": np.eye(4, k=-1) + 2 * np.eye(4),
    "opposite eigenvalues": np.eye(4)[::-1],
    "huge": np.arange(9.0).reshape(3, 3) * 1e30,
    "tiny": np.arange(9.0).reshape(3, 3) * 1e-30,
    "Hilbert": 1 / (np.arange(1, 7) + np.arange(6)[:, None]),
}


@pytest.mark.parametrize("name", HARD_MATRICES)
def test_decompositions_of_hard_matrices_multiply_back(name):
    a = np.float32(HARD_MATRICES[name])
    symmetric, scale = a + a.T, abs(a).max() or 1
    with folding():
        u, s, vh, w, v, values, vectors, q, r = map(
            folded, (*xp.linalg.svd(a), *xp.linalg.eigh(symmetric), *xp.linalg.eig(a), *xp.linalg.qr(a))
        )
    for residual in (u * s @ vh - a, v * w @ v.T - symmetric, a @ vectors - vectors * values, q @ r - a):
        np.testing.assert_allclose(residual / scale, 0, atol=1e-5)
    for basis in (u, vh, v, q):
        np.testing.assert_allclose(adjoint(basis) @ basis, np.eye(len(a)), atol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=0), 1, atol=1e-5)


@pytest.mark.slow
def test_an_iteration_converges_on_the_device(device):
    a = np.float32(np.random.default_rng(0).normal(size=(4, 4)))
    np.testing.assert_allclose(xp.linalg.svdvals(xp.asarray(a)).numpy(), np.linalg.svd(a)[1], atol=1e-5)


def test_tanh_keeps_the_sign_of_zero(device):
    assert np.signbit(xp.tanh(xp.asarray([-0.0, 0.0])).numpy()).tolist() == [True, False]


def test_an_empty_mask_fits_any_axis_and_a_backward_range_is_empty():
    with folding():
        assert xp.ones((2, 3))[xp.zeros(0, dtype=xp.bool)].shape == (0, 3)
        assert xp.arange(0, 1, -1e-40).shape == (0,)


def test_large_integers_are_exact():
    with folding():
        assert folded(xp.arange(2**63 + 1, 2**63 + 6, 2, dtype=xp.uint64)).tolist() == [2**63 + n for n in (1, 3, 5)]
        signed, unsigned = xp.asarray([-1, 2**60, 2**60 + 1]), xp.asarray([2**64 - 1, 2**60], dtype=xp.uint64)
        assert folded(xp.isin(signed, unsigned)).tolist() == [False, True, False]
        assert folded(xp.isin(unsigned, signed, invert=True)).tolist() == [True, False]
        assert folded(xp.isin(signed, -1, invert=True)).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x: xp.expand_dims(x, axis=3), IndexError),
        (lambda x: xp.reshape(x.T, (4,), copy=False), ValueError),
        (lambda x: xp.asarray(x, dtype=xp.int8, copy=False), ValueError),
        (lambda x: xp.asarray([1.0], copy=False), ValueError),
        (lambda x: xp.from_dlpack(np.ones(2), copy=False), BufferError),
        (lambda x: xp.from_dlpack([1.0]), AttributeError),
        (lambda x: xp.arange(300, dtype=xp.uint8), OverflowError),
        (lambda x: xp.concat([]), ValueError),
        (xp.cumulative_sum, ValueError),
        (lambda x: xp.take(x, x, axis=0), IndexError),
        (lambda x: xp.repeat(x, -1), ValueError),
        (lambda x: xp.searchsorted(x, x), ValueError),
        (lambda x: xp.isdtype(x.dtype, "real"), ValueError),
        (xp.iinfo, TypeError),
        (lambda x: x[0].mT, ValueError),
        (lambda x: x.__array_namespace__(api_version="2020.10"), ValueError),
        (xp.linalg.inv, np.linalg.LinAlgError),
        (lambda x: xp.linalg.solve(x, x[0]), np.linalg.LinAlgError),
        (lambda x: xp.linalg.cholesky(-x), np.linalg.LinAlgError),
        (lambda x: xp.linalg.eigh(x[:1]), ValueError),
        (lambda x: xp.linalg.cross(x, x), ValueError),
        (lambda x: xp.fft.fft(x, n=0), ValueError),
        (lambda x: xp.fft.fft(x, norm="none"), ValueError),
        (lambda x: xp.fft.rfft(x * 1j), TypeError),
        (lambda x: xp.sort(x * 1j), TypeError),
        (lambda x: xp.max(x * 1j), TypeError),
        (lambda x: x * 1j < 0, TypeError),
        (lambda x: xp.astype(x * 1j, xp.float32), TypeError),
        (lambda x: x.copy_from(x * 1j), TypeError),
    ],
)
def test_bad_arguments_raise_what_the_standard_says(function, error):
    with folding(), pytest.raises(error) as caught:
        function(xp.ones((2, 2)))
    assert isinstance(caught.value, vkinfer.Error)
