"""Small computations with known answers. Each uses operations in the way that the kernels do."""

import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vkinfer.core.dtypes import Array
from vkinfer.core.shapes import ceil_div
from vkinfer.core.traits import Traits
from vkinfer.gpu.device import Device
from vkinfer.gpu.submission.commands import Dispatch, Span

_THREADS = 64
_CHUNK_BYTES = 16
_UNWRITTEN = 0x55
"""Results start as these bytes, which make no right answer."""


class Probe(NamedTuple):
    dispatch: Dispatch
    """It has no bindings. The result is bound first, and then the inputs."""
    inputs: Sequence[Array]
    expected: Array


def run_probe(device: Device, dispatch: Dispatch, output: Array, inputs: Sequence[Array]) -> Array:
    """Return what the dispatch makes of `output`."""
    spans = []
    for array in (output, *inputs):
        spans.append(Span(device.allocate(array.nbytes), 0, array.nbytes))
        device.upload(spans[-1], array)
    device.record([dispatch._replace(bindings=spans)]).run()
    return device.download(spans[0]).view(output.dtype).reshape(output.shape)


def find_fault(device: Device, probe: Probe) -> str:
    """Run a probe, and describe its wrong results. Return no text if there are none."""
    expected = probe.expected.reshape(-1)
    blank = np.full(expected.nbytes, _UNWRITTEN, np.uint8).view(expected.dtype)
    actual = run_probe(device, probe.dispatch, blank, probe.inputs)
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero((actual != expected) & ~(np.isnan(actual) & np.isnan(expected)))
    if not wrong.size:
        return ""
    first = wrong[0]
    return (
        f"{wrong.size} of {expected.size} results differ; number {first} is {actual[first]!s}, not {expected[first]!s}"
    )


def _dispatch(shader: str, constants: dict[str, int], groups: int = 1, **params: int) -> Dispatch:
    return Dispatch("self-check", shader, constants, params, (), (groups, 1, 1))


def _whole_numbers(low: int, high: int, *shape: int) -> Array:
    """Return fixed numbers that follow no pattern, from `low` to `high`. Importing numpy.random would take longer."""
    mixed = np.arange(1, np.prod(shape) + 1, dtype=np.uint32)
    for _ in range(3):
        mixed *= np.uint32(0x9E3779B1)
        mixed ^= mixed >> np.uint32(15)
    return (mixed.astype(np.int64) % (high - low + 1) + low).reshape(shape)


def compute(_: Traits) -> Probe:
    source = np.arange(4 * _THREADS - 1, dtype=np.uint32)
    return Probe(_dispatch("probe.plain", {"WIDTH": _THREADS}, 4, count=source.size, scale=3), [source], source * 3)


def integer_dots(_: Traits) -> Probe:
    operands = _whole_numbers(-128, 127, 2, _THREADS, 4)
    operands[:, 0] = -128
    expected = (operands.prod(axis=0).sum(axis=1) + 1).astype(np.int32)
    dispatch = _dispatch("probe.dot", {"WIDTH": _THREADS}, count=_THREADS, scale=1)
    return Probe(dispatch, list(operands.astype(np.int8)), expected)


def subgroups(traits: Traits) -> Probe:
    assert traits.subgroup_size is not None
    lanes = traits.subgroup_size
    threads = max(lanes, 1 << min(256, traits.max_threads).bit_length() - 1)
    values, own = _whole_numbers(-999, 999, threads, 4), np.arange(threads)
    exchanged = [values[own ^ 1 << level if 1 << level < lanes else own] for level in range(7)]
    sums = [(team[:, None] == team) @ values for team in (own // lanes, own // threads, own % 2)]
    dispatch = _dispatch("probe_subgroups", {"THREADS": threads, "LANES": lanes})
    return Probe(dispatch, [values.astype(np.float32)], np.array([*exchanged, *sums], np.float32))


def float16_matrices(traits: Traits) -> Probe:
    return _matrices(traits, traits.matrix_shape, "float16", limit=4)


def bfloat16_matrices(traits: Traits) -> Probe:
    return _matrices(traits, traits.matrix_shape, "bfloat16", limit=4)


def int8_matrices(traits: Traits) -> Probe:
    return _matrices(traits, traits.integer_matrix_shape, "int8", limit=128)


def _matrices(traits: Traits, shape: tuple[int, int, int] | None, dtype: str, limit: int) -> Probe:
    assert shape is not None
    assert traits.subgroup_size is not None
    m, n, k = shape
    a0, b0, a1, b1 = np.split(_whole_numbers(-limit, limit - 1, 2 * (m + n), k), np.cumsum([m, n, m]))
    sums = a0 @ b0.T + a1 @ b1.T
    tile = [_padded_lines(lines.astype(dtype)) for lines in (a0, b0, a1, b1 if dtype == "int8" else b1.T)]
    operands = np.concatenate(tile, axis=None)
    constants = {"THREADS": traits.subgroup_size, "LANES": traits.subgroup_size}
    constants |= {"COOPMAT_M": m, "COOPMAT_N": n, "COOPMAT_K": k, "OPERAND_SIZE": operands.size // _CHUNK_BYTES}
    constants |= {"PITCH": tile[0].shape[1] // _CHUNK_BYTES, "B_PITCH": tile[3].shape[1] // _CHUNK_BYTES}
    expected = sums.astype(np.int32) if dtype == "int8" else (sums * sums).astype(np.float32)
    return Probe(_dispatch(f"probe_matrix.{dtype}", constants), [operands], expected)


def _padded_lines(lines: Array) -> Array:
    """Return the bytes of each line, followed by at least one chunk of padding."""
    data = np.ascontiguousarray(lines).view(np.uint8)
    padding = -data.shape[1] % _CHUNK_BYTES + _CHUNK_BYTES
    return np.hstack([data, np.full((len(data), padding), _UNWRITTEN, np.uint8)])


class _Subject(IntEnum):
    """What shaders/glsl/probe_floats.comp computes. Its `half` variant does arithmetic for all but ROUNDING."""

    ROUNDING = 0
    DIVISION = 1
    SPECIAL_VALUES = 2
    MASKS = 3
    SUMS = 4


def _floats(traits: Traits, variant: str, subject: _Subject, cases: Array, expected: Array) -> Probe:
    constants = {"THREADS": _THREADS, "SOFTWARE": traits.software}
    groups = ceil_div(len(cases), _THREADS)
    dispatch = _dispatch(f"probe_floats.{variant}", constants, groups, count=len(cases), subject=subject)
    return Probe(dispatch, [cases], expected)


def _cases(*columns: ArrayLike) -> Array:
    """Return rows of four float32, from up to four columns."""
    return np.stack(np.broadcast_arrays(*columns, *[0] * (4 - len(columns))), axis=1).astype(np.float32)


def _roundings(traits: Traits, variant: str, extremes: Sequence[float]) -> Probe:
    # Values on float16's grid, just past it, and on both sides of the ties between even and odd neighbours.
    steps = (np.arange(1024, 1028)[:, None] + [0, 2**-13, 0.5 - 2**-13, 0.5, 0.5 + 2**-13, 1 - 2**-13]).reshape(-1)
    magnitudes = np.concatenate([steps / 2**23, steps / 2**10, steps * 32, extremes])
    cases = np.concatenate([magnitudes, -magnitudes]).astype(np.float32).reshape(-1, 4)
    with np.errstate(over="ignore"):
        return _floats(traits, variant, _Subject.ROUNDING, cases, np.tile(cases.astype(np.float16), 2))


_LARGE = (65504, 65519, 65520, 1e9, np.inf, np.nan)


def packing(traits: Traits) -> Probe:
    return _roundings(traits, "single", [*_LARGE, *np.array([0, 0.5, 0.75, 1, 1.5, 1023.75]) / 2**24])


def float16_casts(traits: Traits) -> Probe:
    return _roundings(traits, "half", _LARGE)


def _half_arithmetic(traits: Traits, operands: Array) -> Probe:
    """`operands` is [cases, 3, 2]. Their products must be exact, since a multiply-add need not be fused."""
    a, b, c = operands.astype(np.float64).transpose(1, 0, 2)
    cases = np.concatenate([operands, operands[:, :1]], axis=1).astype(np.float16).reshape(-1, 8)
    with np.errstate(all="ignore"):
        expected = np.hstack([a - b, a * b[:, 1:], a * b + c, a * 1024]).astype(np.float16)
    return _floats(traits, "half", _Subject.SUMS, cases, expected)


def float16_arithmetic(traits: Traits) -> Probe:
    return _half_arithmetic(traits, _whole_numbers(-31, 31, _THREADS, 3, 2))


def float16_limits(traits: Traits) -> Probe:
    """Subnormals, ties, overflow, infinities and NaN."""
    triples = [(2**-14, 2**-10, 0), (2**-24, 1, 2**-24), (3, 1, 2048), (1, 1, 2048), (16, 1, 65504), (15, 1, 65504)]
    triples += [(np.inf, 1, -1), (-np.inf, 0, 1), (1, 1, np.nan)]
    return _half_arithmetic(traits, np.repeat(np.array(triples)[:, :, None], 2, axis=2))


def division(traits: Traits) -> Probe:
    """Quotients that are whole numbers, and the remainder that a quotient leaves when it is one unit too small."""
    divisors, quotients = _whole_numbers(3, 4000, 2, 4 * _THREADS)
    rough = np.nextafter(quotients.astype(np.float32), np.float32(0))
    dividends = divisors * quotients
    expected = _cases(quotients, quotients, dividends - rough.astype(np.float64) * divisors)
    return _floats(traits, "single", _Subject.DIVISION, _cases(dividends, divisors, rough), expected)


def special_values(traits: Traits) -> Probe:
    a, b = np.array(list(itertools.product([-np.inf, -2, 0, 3, np.inf, np.nan], repeat=2))).T
    with np.errstate(invalid="ignore"):
        expected = _cases(a + b, a * b, np.maximum(a, b), np.minimum(a, b))
    return _floats(traits, "single", _Subject.SPECIAL_VALUES, _cases(a, b), expected)


def masks(traits: Traits) -> Probe:
    x, mask, shown = np.array(list(itertools.product([-np.inf, 1, np.inf, np.nan], [-np.inf, 0], [0, 1]))).T
    expected = _cases(np.isnan(x), np.isfinite(x), shown, mask == 0)
    return _floats(traits, "single", _Subject.MASKS, _cases(x, mask, shown, 2), expected)


def exact_sums(traits: Traits) -> Probe:
    weights, scale = np.arange(16), 1.4375
    return _floats(traits, "single", _Subject.SUMS, _cases(weights, scale), _cases((weights - 8) * scale))
