"""SPIR-V's instructions that compute a value from values alone. Each function gets the result's type first."""

import numpy as np

from tests.support.interpreter.memory import LANES


def signed(x):
    return x.view(f"i{x.itemsize}")


def each(function):
    """Apply a function to each scalar of the operands. An operand of one scalar is repeated."""

    def apply(result, *operands):
        count = len(result.dtypes)
        scalars = zip(*(x if len(x) == count else x * count for x in operands), strict=True)
        return [function(*own).astype(result.dtypes[0], copy=False) for own in scalars]

    return apply


def on_signed(function):
    return each(lambda *operands: function(*map(signed, operands)))


def bitcast(result, value):
    if len(value) == len(result.dtypes):
        return [x.view(result.dtypes[0]) for x in value]
    return [x.copy() for x in np.stack(np.broadcast_arrays(*value), 1).view(result.dtypes[0]).T]


def _construct(result, *parts):
    scalars = [scalar for part in parts for scalar in part]
    return scalars if result.use is None else scalars * len(result.dtypes)


def _dot(a, b):
    return sum((x * y for x, y in zip(a[1:], b[1:], strict=True)), a[0] * b[0])


def _lines(matrix, count):
    return [matrix[start : start + count] for start in range(0, len(matrix), count)]


def _transpose(result, matrix):
    return [scalar for row in range(result.count) for scalar in matrix[row :: result.count]]


def _halves(_, pair):
    low, high = (x.astype(np.float16).view(np.uint16).astype(np.uint32) for x in pair)
    return [low | high << 16]


def _from_halves(_, word):
    return [(word[0] >> shift).astype(np.uint16).view(np.float16).astype(np.float32) for shift in (0, 16)]


def _field(x, offset, count):
    return x.astype(np.uint64) >> offset & (1 << count.astype(np.uint64)) - 1


def _with_field(x, field, offset, count):
    bits = (1 << count.astype(np.uint64)) - 1 << offset
    return x & ~bits | field.astype(np.uint64) << offset & bits


def _signed_field(x, offset, count):
    sign = (1 << count.astype(np.int64)) >> 1
    return (_field(x, offset, count).astype(np.int64) ^ sign) - sign


def _wide_product(_, a, b):
    products = [x.astype(np.uint64) * y for x, y in zip(a, b, strict=True)]
    return [(product >> shift).astype(np.uint32) for shift in (0, 32) for product in products]


def _lowest_bit(x):
    return np.where(x == 0, -1, np.frexp((x & -x).astype(np.float64))[1] - 1)


OPERATIONS = {
    77: lambda _, vector, index: [np.choose(index[0].astype(np.int64), vector, mode="clip")],
    80: _construct,
    84: _transpose,
    109: each(lambda x: x.astype(np.int64)),
    110: each(lambda x: x.astype(np.int64)),
    111: on_signed(lambda x: x),
    **dict.fromkeys((112, 113, 115), each(lambda x: x)),
    124: bitcast,
    **dict.fromkeys((126, 127), each(np.negative)),
    **dict.fromkeys((128, 129), each(np.add)),
    **dict.fromkeys((130, 131), each(np.subtract)),
    **dict.fromkeys((132, 133, 142, 143), each(np.multiply)),
    134: each(np.floor_divide),
    136: each(np.divide),
    137: each(np.mod),
    144: lambda _, vector, matrix: [_dot(vector, column) for column in _lines(matrix, len(vector))],
    145: lambda result, matrix, vector: [_dot(matrix[row :: result.count], vector) for row in range(result.count)],
    148: lambda _, a, b: [_dot(a, b)],
    151: _wide_product,
    154: lambda _, flags: [np.any(np.broadcast_arrays(*flags), 0)],
    155: lambda _, flags: [np.all(np.broadcast_arrays(*flags), 0)],
    156: each(np.isnan),
    157: each(np.isinf),
    **dict.fromkeys((164, 170, 180), each(np.equal)),
    **dict.fromkeys((165, 171, 183), each(np.not_equal)),
    **dict.fromkeys((166, 197), each(np.bitwise_or)),
    **dict.fromkeys((167, 199), each(np.bitwise_and)),
    **dict.fromkeys((168, 200), each(np.invert)),
    169: each(np.where),
    **dict.fromkeys((172, 186), each(np.greater)),
    **dict.fromkeys((174, 190), each(np.greater_equal)),
    **dict.fromkeys((176, 184), each(np.less)),
    **dict.fromkeys((178, 188), each(np.less_equal)),
    173: on_signed(np.greater),
    175: on_signed(np.greater_equal),
    177: on_signed(np.less),
    179: on_signed(np.less_equal),
    194: each(np.right_shift),
    195: on_signed(np.right_shift),
    196: each(np.left_shift),
    198: each(np.bitwise_xor),
    201: each(_with_field),
    202: each(_signed_field),
    203: each(_field),
}

EXTENDED = {
    2: each(np.rint),
    4: each(np.abs),
    8: each(np.floor),
    9: each(np.ceil),
    27: each(np.exp),
    29: each(np.exp2),
    31: each(np.sqrt),
    32: each(lambda x: 1 / np.sqrt(x)),
    **dict.fromkeys((37, 38), each(np.fmin)),
    39: on_signed(np.minimum),
    **dict.fromkeys((40, 41), each(np.fmax)),
    42: on_signed(np.maximum),
    **dict.fromkeys((43, 44), each(lambda x, low, high: np.fmin(np.fmax(x, low), high))),
    45: on_signed(np.clip),
    50: each(lambda a, b, c: a.astype(np.float64) * b + c),
    58: _halves,
    62: _from_halves,
    73: each(_lowest_bit),
}
"""Those of GLSL.std.450."""

_LANE, _ELEMENT = np.ogrid[:LANES, :8]
LINES = _LANE // 4 + _ELEMENT // 4 * 8
POSITIONS = _LANE % 4 * 2 + _ELEMENT % 2 + _ELEMENT % 4 // 2 * 8
"""Where each lane's elements lie in a fragment, as shaders/glsl/common/fragment_layout.glsl says."""


def multiply_add(a, b, c, invocations):
    """Multiply 16 x 16 fragments. Like the matrix units, this truncates the sum."""

    def by_lines(fragment):
        lines = np.zeros((invocations // LANES, 16, 16))
        scalars = [np.broadcast_to(x, invocations).astype(np.float32) for x in fragment]
        lines[:, LINES, POSITIONS] = np.stack(scalars, 1).reshape(-1, LANES, 8)
        return lines

    exact = by_lines(a) @ by_lines(b).transpose(0, 2, 1) + by_lines(c)
    nearest = exact.astype(np.float32)
    too_large = (abs(nearest) > abs(exact)) & np.isfinite(nearest)
    truncated = np.where(too_large, np.nextafter(nearest, np.float32(0)), nearest)
    return [x.copy() for x in truncated[:, LINES, POSITIONS].reshape(invocations, 8).T]
