"""Moving, casting and summing every dtype."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.numbers import (
    all_bit_patterns,
    assert_identical,
    bits,
    convert,
    random_bits,
    run,
    skip_without_float64,
    with_neighbours,
)
from vkinfer import ops
from vkinfer.compiler.plan import compile_graph
from vkinfer.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT64, NARROW_FLOATS, NARROW_INTEGERS
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import placeholder
from vkinfer.core.tracing import ORIGIN
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import DTYPE_CODES, OPCODES
from vkinfer.kernels.base.task import Target

INCLUDES = Path(__file__).resolve().parents[3] / "shaders" / "glsl" / "common"
SMALL_FLOATS = [*NARROW_FLOATS, FLOAT16, BFLOAT16]


def numbered(include):
    declarations = re.findall(r"^const uint (.*);", (INCLUDES / include).read_text(), re.MULTILINE)
    return {name: int(number) for name, number in re.findall(r"(\w+) = (\d+),", ",".join(declarations) + ",")}


def test_shaders_and_planners_agree_on_numbers():
    assert numbered("opcodes.glsl") == {f"OP_{name.upper()}": code for name, code in OPCODES.items()}
    assert numbered("dtypes.glsl") == {dtype.name.upper(): code for dtype, code in DTYPE_CODES.items()}


def cast(device, x, dtype):
    return run(device, lambda x: ops.cast(x, np.dtype(dtype)), x)


def narrowed(x, dtype):
    """Cast as ml_dtypes does from 0.7 on. Earlier versions round up everything above the smallest float8_e8m0fnu."""
    if np.dtype(dtype).name == "float8_e8m0fnu":
        x = np.where((x > 2.0**-127) & (x < 1.5 * 2.0**-127), np.float32(2.0**-127), x)
    return convert(x, dtype)


def boundaries(dtype):
    """Every positive value of a small float, and the ties between them and past the largest, as float32."""
    values = convert(all_bit_patterns(dtype), float)
    values = np.unique(np.abs(values[np.isfinite(values)]))
    edges = np.append(values, [2 * values[-1] - values[-2], 2 * values[-1]])
    return convert(np.concatenate([edges, (edges[1:] + edges[:-1]) / 2]), FLOAT32)


@pytest.mark.parametrize("dtype", [*SMALL_FLOATS, *NARROW_INTEGERS], ids=str)
def test_every_bit_pattern_widens_exactly(device, dtype):
    x = all_bit_patterns(dtype)
    assert_identical(cast(device, x, FLOAT32), convert(x, FLOAT32), bits(x))


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_float32_narrows_as_in_ml_dtypes(device, dtype):
    x = np.concatenate([boundaries(dtype), np.float32([0, np.inf, np.nan]), random_bits(FLOAT32, 5001)])
    x = with_neighbours(x)
    assert_identical(cast(device, x, dtype), narrowed(x, dtype), x)


@pytest.mark.parametrize("dtype", SMALL_FLOATS, ids=str)
def test_float64_narrows_with_one_rounding(device, dtype):
    ties = boundaries(dtype)
    ties = ties[np.isfinite(ties) & (ties > 0)]
    # A float64 next to a tie would become the tie in float32. It must round as the float32 on the same side does.
    x = with_neighbours(ties.astype(FLOAT64))
    assert_identical(cast(device, x, dtype), narrowed(with_neighbours(ties), dtype), x)


def test_float64_converts_to_and_from_float32(device):
    single = np.concatenate([random_bits(FLOAT32, 20001), np.float32([0, 1e-45, 1e-38, 3.4028235e38, np.inf, np.nan])])
    double = convert(single, FLOAT64)
    assert_identical(cast(device, single, FLOAT64), double, single)
    ties = (bits(double) | np.uint64(1 << 28)).view(FLOAT64)
    x = with_neighbours(np.concatenate([double, ties, random_bits(FLOAT64, 5000), np.arange(9) * 2.0**-150]))
    assert_identical(cast(device, x, FLOAT32), convert(x, FLOAT32), x)


def rounded(number, digits):
    """Round an integer to nearest even at `digits` significant bits."""
    unit = 1 << max(abs(number).bit_length() - digits, 0)
    whole, rest = divmod(number, unit)
    return (whole + (2 * rest + whole % 2 > unit)) * unit


@pytest.mark.parametrize("source", ["int32", "uint32", "int64", "uint64"])
@pytest.mark.parametrize(("dtype", "digits"), [(BFLOAT16, 8), (FLOAT32, 24), (FLOAT64, 53)], ids=str)
def test_integers_round_once(device, source, dtype, digits):
    info = np.iinfo(source)
    ties = [
        ((1 << digits) + odd << shift >> digits) + step for shift in range(64) for odd in (1, 3) for step in (-1, 0, 1)
    ]
    numbers = [info.min, info.max, *ties, *(-n for n in ties), *random_bits(source, 500).tolist()]
    x = np.array([n for n in numbers if info.min <= n <= info.max], source)
    expected = np.array([float(rounded(n, digits)) for n in x.tolist()]).astype(dtype)
    assert_identical(cast(device, x, dtype), expected, x)


@pytest.mark.parametrize("source", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64"])
def test_floats_truncate_to_integers(device, source, dtype):
    x = np.concatenate([np.arange(0, 300, 0.5), 2.0 ** np.arange(-1074, 65), 1.7 ** np.arange(84), [np.inf, np.nan]])
    x = with_neighbours(convert(x, source))
    if dtype != "bool":
        x = x[np.isfinite(x)]
        x = x[[np.iinfo(dtype).min <= int(number) <= np.iinfo(dtype).max for number in x]]
    assert_identical(cast(device, x, dtype), convert(x, dtype), x)


@pytest.mark.parametrize("source", [FLOAT32, INT64], ids=str)
@pytest.mark.parametrize("dtype", NARROW_INTEGERS, ids=str)
def test_narrow_integers_wrap(device, source, dtype):
    x = np.arange(-300, 301).astype(source)
    expected = (x.astype(int) % all_bit_patterns(dtype).size).astype(np.uint8).view(dtype)
    assert_identical(cast(device, x, dtype), expected, x)
    assert_identical(ops.cast(ops.constant(x), dtype).numpy(), expected, x)


@pytest.mark.parametrize(
    "names",
    [
        "int4 int64",
        "int8 uint64",
        "uint32 int64",
        "int64 int16",
        "int16 float8_e4m3fn",
        "int4 float4_e2m1fn",
        "float8_e5m2 float8_e4m3fnuz",
        "float8_e4m3fnuz bool",
        "float6_e3m2fn int8",
        "float8_e8m0fnu float64",
        "float16 float64",
        "uint16 float16",
    ],
)
def test_other_pairs_agree_with_the_reference(device, names):
    source, dtype = map(np.dtype, names.split())
    x = all_bit_patterns(source) if source.itemsize <= 2 else random_bits(source, 1001)
    assert_identical(cast(device, x, dtype), ops.cast(ops.constant(x), dtype).numpy(), x)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, np.dtype("float8_e5m2"), FLOAT64], ids=str)
def test_bitcasts_keep_every_bit(device, dtype):
    x = all_bit_patterns(dtype) if dtype.itemsize <= 2 else random_bits(dtype, 20001)
    np.testing.assert_array_equal(run(device, lambda x: ops.bitcast(x, bits(np.empty(0, dtype)).dtype), x), bits(x))


@pytest.mark.parametrize("dtype", [FLOAT64, np.dtype("float8_e4m3fnuz"), np.dtype("int4")], ids=str)
def test_moving_keeps_every_bit(device, dtype):
    x = (random_bits(dtype, 35) if dtype == FLOAT64 else np.resize(all_bit_patterns(dtype)[::-5], 35)).reshape(5, 7)
    given = (x, np.array([4, 0, 2], np.int32), np.arange(7) % 3 == 0)

    def move(x, rows, mask):
        taken = ops.take(x, rows)
        return [ops.where(mask, x, 3), ops.concat([ops.move_axis(x, 0, 1), ops.move_axis(taken, 0, 1)], 1)]

    for actual, expected in zip(run(device, move, *given), move(*map(ops.constant, given)), strict=True):
        np.testing.assert_array_equal(bits(actual), bits(expected.numpy()))


def test_one_byte_floats_compute_through_float32(device):
    x = (np.arange(24).reshape(4, 6) % 7 - 3).astype("float8_e4m3fn")

    def compute(x):
        return [x * x + 1, x < 1, ops.reduce("add", x, [1]), ops.matmul(x, ops.move_axis(x, 0, 1))]

    for actual, expected in zip(run(device, compute, x), compute(ops.constant(x)), strict=True):
        assert_identical(actual.ravel(), expected.numpy().ravel())


FLOAT64_ARITHMETIC = {
    "map": lambda x: x * x,
    "sum": lambda x: ops.reduce("add", x, [1]),
    "maximum": lambda x: ops.reduce("maximum", x, [0]),
    "matmul": lambda x: ops.matmul(x, ops.move_axis(x, 0, 1)),
    "running sum": lambda x: ops.cumulative("add", x, 1),
    "running log-sum-exp": lambda x: ops.cumulative("logaddexp", x, 0),
    "softmax": ops.softmax,
}


@pytest.mark.parametrize("name", FLOAT64_ARITHMETIC)
def test_float64_keeps_its_precision(device, name):
    skip_without_float64(device, FLOAT64)
    x, function = np.random.default_rng(0).uniform(0.5, 2, (5, 9001)), FLOAT64_ARITHMETIC[name]
    np.testing.assert_allclose(run(device, function, x), function(ops.constant(x)).numpy(), rtol=1e-13)


@pytest.mark.parametrize("name", FLOAT64_ARITHMETIC)
def test_float64_arithmetic_is_refused_by_name_without_the_feature(name):
    token = ORIGIN.set('Op "node"')
    result = FLOAT64_ARITHMETIC[name](placeholder(FLOAT64, (5, 9)))
    ORIGIN.reset(token)
    with pytest.raises(UnsupportedError, match=r'Op "node": float64 .* Small GPU lacks'):
        compile_graph([result], Target(Traits(name="Small GPU")))


def test_moving_and_casting_float64_need_no_feature():
    x = placeholder(FLOAT64, (5, 9))
    result = ops.cast(ops.where(ops.cast(x, BOOL), ops.take(x, placeholder(INT64, (5,))), 1), FLOAT32)
    shaders = [launch.shader for launch in compile_graph([result], Target(Traits())).launches]
    assert shaders
    assert not any(shader.endswith("double") for shader in shaders)
