"""Random ONNX models made of the patterns that the compiler rewrites, and of near misses of them.

A model is a few independent layers. Each has inputs of its own, so that no rounding error or NaN of one decides what
another does, and its operands are chosen so that the order of a sum changes no infinity and no rounded value.
"""

import random

import numpy as np
from onnx import TensorProto, helper

from tests.support.models import make_model

LOWEST = np.finfo(np.float32).min
SIZES = {"batch": (1, 1, 2, 3), "rows": (1, 1, 2, 5, 9, 18), "keys": (1, 4, 7, 12, 37), "side": (4, 5, 8)}
"""The sizes that change from run to run, with their choices."""


class Draft:
    """A model under construction, which also knows how to make its feeds."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.makers, self.outputs = [], {}, {}, []

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def whole(self, shape, low=-3, high=3, dtype=np.float32):
        return self.numbers.integers(low, high + 1, shape).astype(dtype)

    def constant(self, array, dtype=None):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(array, dtype or getattr(array, "dtype", np.float32))
        return name

    def ints(self, *numbers):
        return self.constant(numbers, np.int64)

    def feed(self, shape, make):
        """Add an input. Its `shape` holds numbers and names from `SIZES`, and `make` fills it."""
        name = f"x{len(self.makers)}"
        self.makers[name] = shape, make
        return name

    def floats(self, *shape, factor=1.0, spoilers=(np.inf, -np.inf, np.nan)):
        """Add an input of small whole numbers times `factor`. In some runs it also holds one or two `spoilers`."""

        def make(sizes):
            x = self.whole(sizes) * np.float32(factor)
            for _ in range(self.pick(0, 0, 1, 2) if spoilers else 0):
                x.flat[self.pick(-1, self.random.randrange(x.size))] = self.pick(*spoilers)
            return x

        return self.feed(shape, make)

    def booleans(self, *shape):
        return self.feed(shape, lambda sizes: self.numbers.random(sizes) < self.pick(0.2, 0.7, 1))

    def op(self, op_type, *inputs, **attributes):
        name = f"v{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], **attributes))
        return name

    def rounded(self, x):
        return self.op("Cast", self.op("Cast", x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)

    def feeds(self):
        """Draw new sizes, and fill the inputs."""
        sizes = {name: self.pick(*choices) for name, choices in SIZES.items()}
        return {name: make([sizes.get(n, n) for n in shape]) for name, (shape, make) in self.makers.items()}


def _masked(d, scores):
    shape = d.pick(("keys",), ("rows", "keys"), ("batch", 1, 1, "keys"), ("batch", 1, "rows", "keys"), ("rows", 1))
    fill, visible = d.constant(d.pick(LOWEST, LOWEST, -np.inf, -1e9, -2.0)), d.booleans(*shape)
    match d.pick("select", "select", "fill", "add", "bias", "other scores"):
        case "select":
            return d.op("Where", visible, scores, fill)
        case "fill":
            return d.op("Where", d.op("Not", visible), fill, scores)
        case "add":
            return d.op("Add", d.op("Where", visible, d.constant(0), fill), scores)
        case "bias":
            return d.op("Add", scores, d.floats(*shape, spoilers=(-np.inf, np.nan)))
    return d.op("Where", visible, scores, d.floats(*shape, spoilers=(-np.inf,)))


def attention(d):
    width, heads, extreme = d.pick(8, 16, 6), d.pick(1, 2), d.pick(1, 1, 1, 2.0**80, 2.0**-80)
    q = d.floats("batch", 2, "rows", width, factor=0.25 / extreme, spoilers=(np.nan,))
    k = d.floats("batch", heads, "keys", width, factor=0.25 / extreme)
    v = d.floats("batch", heads, "keys", d.pick(8, width))
    if extreme != 1 or d.chance(0.3):
        q, k = (d.op("Mul", x, d.constant(extreme / 2)) for x in (q, k))
    scores = d.op("MatMul", q, d.op("Transpose", k, perm=[0, 1, 3, 2]))
    if d.chance(0.15):
        scores = d.op("Sub", d.rounded(d.op("Add", scores, d.constant(2048))), d.constant(2048))
    if d.chance(0.15):
        scores = d.op("Div", d.rounded(d.op("Mul", scores, d.constant(2.0**-24))), d.constant(2.0**-24))
    if d.chance(0.7):
        scores = d.op(d.pick("Mul", "Div"), scores, d.constant(d.pick(2, 0.5, -1)))
    for _ in range(d.pick(0, 1, 1, 2, 2, 3)):
        scores = _masked(d, scores)
    weights = d.op("Softmax", scores, axis=d.pick(-1, -1, -1, -1, -2))
    if d.chance(0.3):
        weights = d.op("Where", d.op("IsNaN", weights), d.constant(d.pick(0, 0, 0, 1)), weights)
    return [d.op("MatMul", weights, v), *[weights] * d.chance(0.1)]


def _linear(d, x, depth, columns):
    """A product with weights that are floats or codes."""
    if d.chance(0.6):
        weights = d.constant(d.whole((depth, columns)) / 8)
    else:
        dtype, shape = d.pick(np.int8, np.uint8), d.pick((), (columns,))
        codes, zeros = (d.constant(d.whole(sizes, 0, 7, dtype)) for sizes in ((depth, columns), shape))
        scales = d.constant(np.float32(2) ** d.whole(shape, -4, -2) * np.float32(d.pick(1, 1 + 2**-12)))
        weights = d.op("DequantizeLinear", codes, scales, zeros, axis=1)
        weights = d.rounded(weights) if d.chance(0.2) else weights
    y = d.op("MatMul", x, weights)
    return d.op("Add", y, d.constant(d.whole(d.pick((columns,), (1, columns), ())))) if d.chance(0.6) else y


def norm(d):
    depth = d.pick(64, 72, 10)
    x = d.floats("batch", "rows", depth)

    def mean(y):
        return d.op(d.pick(*["ReduceMean"] * 7, "ReduceSum"), y, d.ints(d.pick(*[-1] * 7, 1)))

    centred = d.op("Sub", x, mean(x)) if d.chance(0.6) else x
    squared = centred if d.chance(0.85) else x
    squares = d.op("Pow", squared, d.constant(2)) if d.chance(0.5) else d.op("Mul", squared, squared)
    root = d.op("Sqrt", d.op("Add", mean(squares), d.constant(d.pick(0.01, 1))))
    y = d.op("Div", centred, root) if d.chance(0.6) else d.op("Mul", centred, d.op("Reciprocal", root))
    for op_type in ("Mul", "Add"):
        y = d.op(op_type, y, d.constant(d.whole(d.pick((depth,), (depth,), ())))) if d.chance(0.6) else y
    return [_linear(d, y, depth, 24) if d.chance(0.7) else y]


def projections(d):
    depth = d.pick(64, 68, 21)
    x = d.floats("batch", "rows", depth)
    parts = [_linear(d, x, depth, d.pick(8, 16, 16, 5)) for _ in range(d.pick(2, 3, 4))]
    return [d.op("Concat", *parts, axis=-1), parts[0]] if d.chance(0.5) else parts


def gated(d):
    x = d.floats(1, "rows", 64, factor=0.25, spoilers=(np.nan,))
    gate, values = _linear(d, x, 64, 64), _linear(d, x, 64, 64)
    hidden = d.op(d.pick("Mul", "Mul", "Add"), d.op("Abs", gate) if d.chance(0.5) else gate, values)
    return [_linear(d, hidden, 64, 8)]


def rotation(d):
    x, cut = d.floats("batch", 2, "rows", 8), d.pick(4, 4, 4, 2)
    first, second = (d.op("Slice", x, d.ints(start), d.ints(end), d.ints(-1)) for start, end in ((0, cut), (cut, 8)))
    parts = d.pick(*[(d.op("Neg", second), first)] * 2, (d.op("Neg", first), second), (second, d.op("Neg", first)))
    turned = d.op("Mul", d.op("Concat", *parts, axis=-1), d.floats("rows", 8))
    return [d.op("Add", d.op("Mul", x, d.floats("rows", 8)), turned)]


def quantised(d):
    def snapped(x, scale):
        scale, zero = d.constant(scale), d.constant(d.whole((), 0, 9, d.pick(np.int8, np.uint8)))
        codes = d.op("QuantizeLinear", x, scale, zero)
        return d.op("DequantizeLinear", codes, scale if d.chance(0.8) else d.constant(0.5), zero)

    convolves, factor = d.chance(0.4), d.pick(1, 1, 1, 2.0**70)
    shape, weight_shape = (("batch", 8, "side", 6), (8, 8, 3, 3)) if convolves else (("batch", "rows", 24), (24, 8))
    x = snapped(d.floats(*shape, factor=0.75, spoilers=(np.inf, -np.inf, 1e9)), d.pick(0.25, 0.5))
    if factor != 1:
        x = snapped(d.op("Mul", x, d.constant(1 / factor)), 0.25 / factor)
    scales, axis = np.float32(2) ** d.whole(d.pick((), (8,)), -3, -1), 0 if convolves else 1
    weights = d.op("DequantizeLinear", d.constant(d.whole(weight_shape, dtype=np.int8)), d.constant(scales), axis=axis)
    y = d.op("Conv", x, weights, pads=[1] * 4) if convolves else d.op("MatMul", x, weights)
    y = d.op("Mul", y, d.constant(factor)) if factor != 1 else y
    y = d.op("Add", y, d.constant(d.whole(d.pick((), (6,) if convolves else (8,))))) if d.chance(0.6) else y
    return [snapped(y, 0.5) if d.chance(0.6) else y]


def convolution(d):
    channels, filters, groups = d.pick((3, 8, 1), (16, 16, 1), (8, 8, 8), (16, 8, 4), (6, 4, 2))
    x = d.floats("batch", channels, "side", d.pick("side", 7))
    size, strides, dilations = ([d.pick(*options) for _ in "hw"] for options in ((1, 2, 3, 3), (1, 2, 3), (1, 1, 2)))
    pads = [d.pick(0, 1) * (taps > 1) for taps in size * 2]
    if d.chance(0.5):
        op_type, shape = "ConvTranspose", (channels, filters // groups, *size)
    else:
        op_type, shape, dilations = "Conv", (filters, channels // groups, *size), [1, 1]
    operands = [d.constant(d.whole(shape)) if d.chance(0.8) else d.floats(*shape, spoilers=())]
    operands += [d.constant(d.whole((filters,)))] * d.chance(0.5)
    y = d.op(op_type, x, *operands, group=groups, strides=strides, dilations=dilations, pads=pads)
    return [d.op("Concat", y, d.op("Neg", y), axis=d.pick(0, 1, 3)) if d.chance(0.3) else y]


LAYERS = (attention, attention, attention, norm, projections, gated, rotation, quantised, convolution, convolution)


def random_model(seed, layers=2, runs=3):
    """Return a model, and feeds of changing shapes for it."""
    d = Draft(seed)
    for place in range(layers):
        d.outputs += LAYERS[(seed * layers + place) % len(LAYERS)](d)
    feeds = [d.feeds() for _ in range(runs)]
    return make_model(d.nodes, feeds[0], d.outputs, d.constants), feeds
