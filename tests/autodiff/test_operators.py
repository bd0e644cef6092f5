"""Every ONNX operator has the gradient that finite differences give, or refuses by the name of its node."""

import re

import numpy as np
import pytest

from tests.onnx.symbolic_nodes import Trace, cases_by_operator
from tests.support import differentiable
from tests.support.graphs import check, make_engine, normal, trace
from tests.support.models import single_node
from vkinfer import Error, UnsupportedError, ops
from vkinfer.autodiff import gradients
from vkinfer.autodiff.backward import RULES
from vkinfer.autodiff.tracer import differentiable_tracing
from vkinfer.core.dtypes import FLOAT32, FLOAT64
from vkinfer.core.graph import apply, constant, evaluate, placeholder, walk
from vkinfer.core.primitive import Primitive
from vkinfer.core.symbolic import NotSymbolicError
from vkinfer.core.tracing import TRACER
from vkinfer.onnx.interpreting import calls
from vkinfer.onnx.interpreting.feeds import FeedBinder
from vkinfer.onnx.loading.loader import load
from vkinfer.onnx.reference import Reference
from vkinfer.ops.attention.linear import LinearRecurrence
from vkinfer.ops.distances import squared_distances
from vkinfer.ops.experts import ExpertMatMul
from vkinfer.ops.kv_cache import compact_kv
from vkinfer.ops.packed import PackedMatMul
from vkinfer.ops.recurrent import ACTIVATIONS, GATES, Activation, Direction, Recurrence, RecurrentOperands

MAX_ELEMENTS = 20_000
STEP = 1e-6

WITHOUT_A_RULE = {
    "takes no floats": "ArgSort CheckedIndices InverseIndex Iota RandomBits Repacked ShapeTensor Stored _Read",
    "gives integers": "NMS",
    "is not made from a model": "PagedAttention UnpackRows WriteSlots",
    "is made after gradients are taken": (
        "Append DecodeAttention Moments NormalizeGroups PrologueMatMul RowMajorConcat SubpixelConv TakeWeights "
        "WriteRow _PartialRoiAlign"
    ),
    "is rewritten in real numbers at once": "FromParts Part",
    "is written as its formula where gradients may be taken": "GridSample",
    "is refused": "Coupling DynamicQuantize MinMax QuantizedMatMul TreeWalk",
}
REFUSING = re.compile(
    r"BitCast|(Dynamic)?Quantize\w+"
    r"|TreeEnsemble\w*|SVMClassifier|OneHot"
)
"""The operators that may refuse: they quantise, walk trees, or have the host read floats."""


def in_float64(roots, given):
    """Evaluate a float32 graph with no rounding between its primitives, so that differences are exact enough."""
    known = dict(given)
    for value in walk(roots):
        if value not in known:
            arrays = [known[operand] for operand in value.inputs]
            if getattr(value.op, "function", None) == "bitcast":
                arrays = [arrays[0].astype(value.inputs[0].dtype)]
            with np.errstate(all="ignore"):
                result = value.data if value.op is None else np.asarray(value.op.reference(*arrays))
                if getattr(value.op, "function", None) == "cast" and value.inputs[0].dtype == FLOAT64:
                    result = arrays[0] if value.dtype == FLOAT32 else result
                known[value] = result.astype(FLOAT64 if value.dtype == FLOAT32 else value.dtype)
    return [known[root] for root in roots]


def assert_matches_differences(outputs, given):
    """Check the gradient of a weighting of the outputs by each of the inputs in `given`."""
    terms = [ops.reduce("add", y * constant(normal(*y.shape, seed=n))) for n, y in enumerate(outputs)]
    total = sum(terms[1:], terms[0])
    for number, (x, slope) in enumerate(zip(given, gradients(total, list(given)), strict=True)):
        direction = normal(*x.shape, seed=50 + number)
        for offset in (0, 0.01):  # The second point is for an example that lies on a kink.
            point = {other: array.astype(FLOAT64) for other, array in given.items()}
            point[x] = point[x] + offset * abs(normal(*x.shape, seed=70))
            middle, gradient = in_float64([total, slope], point)
            ahead, behind = (in_float64([total], point | {x: point[x] + h * direction})[0] for h in (STEP, -STEP))
            forwards, backwards, terms = (ahead - middle) / STEP, (middle - behind) / STEP, gradient * direction
            is_jump = abs(ahead - behind) > 0.01 * (1 + abs(middle))
            if not is_jump and abs(forwards - backwards) <= 1e-3 * abs(forwards) + 1e-4:
                assert np.isfinite(gradient).all(), f"input {number} has a gradient that is not finite"
                tolerance = 1e-3 * abs(terms).sum() + 1e-7 * (1 + abs(middle))
                assert terms.sum() == pytest.approx((forwards + backwards) / 2, abs=tolerance), f"input {number}"
                break


class Reader(Reference):
    """Traces a model with its finite float32 inputs as placeholders."""

    def trace(self, feeds):
        arrays, call = FeedBinder(self._graph).bind(None, feeds)
        inputs = [
            placeholder(x.dtype, x.shape) if x.dtype == FLOAT32 and x.size and np.isfinite(x).all() else constant(x)
            for x in arrays
        ]
        self._feeds = {x: array for x, array in zip(inputs, arrays, strict=True) if not x.is_constant}
        token = TRACER.set(self)
        try:
            with differentiable_tracing(set(self._feeds)):
                outputs = calls.trace(self._graph, inputs, call)[0]
        finally:
            TRACER.reset(token)
        floats = [y for y in outputs if y.dtype == FLOAT32 and y.size]
        finite = [np.isfinite(array).all() for array in evaluate(floats, self._feeds)]
        return [y for y, is_finite in zip(floats, finite, strict=True) if is_finite], self._feeds


def is_small_and_has_floats(feeds):
    arrays = [x for x in feeds.values() if isinstance(x, np.ndarray)]
    return any(x.dtype == FLOAT32 for x in arrays) and all(x.size <= MAX_ELEMENTS for x in arrays)


@pytest.mark.slow
def test_every_operator_is_right_or_refuses_by_name():
    checked, faults = set(), []
    for (_, op_type), cases in cases_by_operator().items():
        for name, model, feeds in [(x.name, x._model, x._feeds) for x in cases if is_small_and_has_floats(x._feeds)]:
            try:
                outputs, given = Reader(load(model)).trace(feeds)
                if outputs and given:
                    assert_matches_differences(outputs, given)
                    checked.add(op_type)
            except UnsupportedError as error:
                if not re.match(rf'({REFUSING.pattern}) "[^"]+":? (it )?has no gradient', str(error)):
                    faults.append(f"{name}: {error}")
            except AssertionError as error:
                faults.append(f"{name}: {error}")
    assert not faults, "\n".join(faults)
    assert len(checked) > 200
    assert checked >= {"Attention", "GRU", "GridSample", "LSTM", "Loop", "MatMulNBits", "MoE", "Resize", "Scan"}


@pytest.mark.parametrize(
    ("op_type", "x", "expected"),
    [
        ("Softplus", [0, 200, -200], [0.5, 1, 0]),
        ("Elu", [0, 200, -200], [1, 1, 0]),
        ("Celu", [0, 200, -200], [1, 1, 0]),
        ("Mish", [0, 200, -200], [0.6, 1, 0]),
        ("LogSoftmax", [0, 0, -200], [-0.5, -0.5, 1]),
        ("ReduceLogSumExp", [200, 200, 0], [0.5, 0.5, 0]),
    ],
)
def test_smooth_functions_are_right_at_ties_and_at_extremes(op_type, x, expected):
    model, feeds = single_node(op_type, [np.float32(x)])
    (y,), given = Reader(load(model)).trace(feeds)
    np.testing.assert_allclose(evaluate(gradients(ops.reduce("add", y), list(given)), given)[0], expected, atol=1e-6)


def test_a_sample_at_the_centre_of_a_pixel_can_move():
    """The offsets of a deformable convolution start as zeros. The slope there is that towards the next pixel."""
    image, offsets = np.float32([[[[0, 1], [10, 30]]]]), np.zeros((1, 2, 2, 2), np.float32)
    model, feeds = single_node("DeformConv", [image, np.ones((1, 1, 1, 1), np.float32), offsets], constants=[0, 1])
    (y,), given = Reader(load(model)).trace(feeds)
    (found,) = evaluate(gradients(ops.reduce("add", y), list(given)), given)
    assert found[0].tolist() == [[[10, 29], [-10, -30]], [[1, -1], [20, -30]]]


def recurrent(cell, names, *, lengths=None, units=0, **options):
    """Four steps of a batch of three, in both directions, with two hidden units."""
    activations = tuple(Activation(name, 0.3, 0.6) for name in names)
    directions = Direction(False, activations), Direction(True, activations)
    op = Recurrence(cell, directions, has_unit_weights=bool(units), has_lengths=bool(lengths), **options)
    width = GATES[cell] * 2

    def function(projected, weights, *rest):
        known = lengths and constant(np.int32(lengths))
        return op.apply(RecurrentOperands(projected, weights, rest[: op.states], rest[-1] if units else None, known))

    return function, [(4, 3, 2, width), (2, width, 2), *[(3, 2, 2)] * op.states, *[(2, 2 * units)] * bool(units)]


def linear(op):
    width, rows = 2 * op.group_size + 5 + op.gate_width + op.delta, 2 + 3 * op.group_size + 6 * op.keep_states
    return lambda *x: apply(op, x, FLOAT32, (1, 2, rows, 3)), [(1, 2, 3, width), (1, 2, 2, 3)]


BYTES = np.random.default_rng(0).integers(256, size=(3, 8, 8), dtype=np.uint8)
CHOICES, PACKING = constant(np.int32([2, 0, 2, 2, 0])), PackedMatMul(4, 8)
PRIMITIVES = {
    **{f"rnn {name}": recurrent("rnn", [name]) for name in ACTIVATIONS},
    "gru": recurrent("gru", ["sigmoid", "tanh"], lengths=[4, 0, 2], clip=1.0),
    "gru reset after": recurrent("gru reset after", ["sigmoid", "tanh"], units=1),
    "lstm": recurrent("lstm", ["sigmoid", "tanh", "softsign"], lengths=[1, 4, 3], units=3, clip=1.5),
    "lstm coupled": recurrent("lstm", ["sigmoid", "tanh", "tanh"], input_forget=True),
    "linear attention": linear(LinearRecurrence(1, 0, delta=False, keep_states=False)),
    "gated delta rule": linear(LinearRecurrence(2, 2, delta=True, keep_states=True)),
    "compact": (lambda x: compact_kv(x, 3, constant(np.int32([1, 3, 0]))), [(3, 2, 5, 4)]),
    "distances": (squared_distances, [(3, 4), (5, 4)]),
    "packed": (lambda x, scales: PACKING.of(x, constant(BYTES[0]), scales), [(2, 3, 13), (8, 2, 2)]),
    "experts": (lambda x, w: apply(ExpertMatMul(None, False), [x, CHOICES, w], FLOAT32, (5, 6)), [(5, 7), (3, 6, 7)]),
    "packed experts": (
        lambda x, scales: apply(ExpertMatMul(PACKING, False), [x, CHOICES, constant(BYTES), scales], FLOAT32, (5, 8)),
        [(5, 16), (3, 8, 2, 1)],
    ),
}
"""Functions and the shapes of their operands, for the primitives that have no twin in `differentiable.CASES`."""


def operands(name):
    return [normal(*shape, seed=seed) for seed, shape in enumerate(PRIMITIVES[name][1])]


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_match_finite_differences(name):
    inputs, outputs = trace(PRIMITIVES[name][0], *operands(name))
    assert_matches_differences(outputs, dict(zip(inputs, operands(name), strict=True)))


@pytest.mark.parametrize("name", ["experts", "compact"])
def test_the_device_computes_the_same_gradients(device, name):
    case = differentiable.Case(PRIMITIVES[name][0], None, operands(name))
    check(make_engine(device), case.backward, *case.arrays, tolerance=2e-5)


def test_every_primitive_has_a_tested_rule_or_a_reason_to_have_none():
    import vkinfer.compiler  # noqa: F401 (The planners import every primitive.)

    def subclasses(kind):
        return {each for child in kind.__subclasses__() for each in (child, *subclasses(child))}

    ours = {kind for kind in subclasses(Primitive) if kind.__module__.startswith("vkinfer.")}
    assert {kind.__name__ for kind in ours - set(RULES)} <= set(" ".join(WITHOUT_A_RULE.values()).split())
    cases = [(case.function, case.arrays) for case in differentiable.CASES.values()]
    cases += [(function, operands(name)) for name, (function, _) in PRIMITIVES.items()]
    assert {type(value.op) for function, arrays in cases for value in walk(trace(function, *arrays)[1])} >= set(RULES)


def symbolic_gradients(case, sites, size, bounds=None):
    """Trace a case, and replace its outputs by the gradients of the sum of their squares."""
    traced = Trace(case, sites, size, bounds)
    terms = [ops.reduce("add", y * y) for y in traced.outputs if y.dtype == FLOAT32]
    inputs = [x for x in traced.inputs if x.dtype == FLOAT32 and not x.is_constant]
    traced.outputs = gradients(sum(terms, constant(0, FLOAT32)), inputs)
    return traced


@pytest.mark.slow
def test_gradients_take_the_symbolic_sizes_that_their_operators_take():
    compared, exact = 0, set()
    for (_, op_type), (case, *_) in cases_by_operator().items():
        for size, sites in case.variations() if is_small_and_has_floats(case._feeds) else ():
            size = max(size, 2)
            try:
                is_symbolic = Trace(case, sites, size, (2, 64)).variables_at(size + 2) is not None
                expected = symbolic_gradients(case, sites, size + 2).evaluate() if is_symbolic else None
            except (Error, NotSymbolicError):
                continue
            if expected is None:
                continue
            try:
                traced = symbolic_gradients(case, sites, size, (2, 64))
                variables = traced.variables_at(size + 2)
            except NotSymbolicError:
                variables = None
            if variables is None:
                exact.add(op_type)
                continue
            for actual, wanted in zip(traced.evaluate(variables), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4, err_msg=f"{case.name} {sites}")
            compared += 1
    assert compared > 600
    assert exact <= {"GRU", "GatedDeltaNet", "LSTM", "LinearAttention", "RNN"} | {"DynamicSlice", "STFT"}
