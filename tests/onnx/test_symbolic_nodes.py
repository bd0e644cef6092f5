"""A lowering that is traced with symbolic sizes either refuses, or is right for every size that it then accepts."""

import dataclasses
import os

import numpy as np
import onnx
import pytest

from tests.onnx.node_cases import known_failure, node_cases
from vkinfer.core.errors import IndexingError
from vkinfer.core.graph import Value, constant, empty, evaluate, placeholder, walk
from vkinfer.core.shape_tensor import ShapeTensor
from vkinfer.core.symbolic import is_symbolic
from vkinfer.core.tracing import TRACER
from vkinfer.onnx.interpreting import calls
from vkinfer.onnx.interpreting.feeds import FeedBinder
from vkinfer.onnx.loading.loader import load
from vkinfer.runtime.plans.symbolic_shapes import infer_symbolic_shapes

MAX_ELEMENTS = 1 << 16
STRIDE = int(os.environ.get("VKINFER_TEST_STRIDE", "5"))
"""Neighbouring cases mostly test the same operator. 1 takes them all."""


def traced(graph, inputs, call):
    token = TRACER.set(None)
    try:
        return calls.trace(graph, inputs, call)[0]
    finally:
        TRACER.reset(token)


def filled_in(item, number):
    if isinstance(item, tuple):
        return tuple(filled_in(part, number) for part in item)
    if dataclasses.is_dataclass(item):
        return dataclasses.replace(item, **{name: filled_in(part, number) for name, part in vars(item).items()})
    return number(item) if is_symbolic(item) else item


def computed_at(outputs, feeds, shape_env, point):
    """Evaluate a symbolic graph for other sizes, or return None if it does not accept them."""
    sizes = []

    def note(size):
        sizes.append(size)
        return size

    values = walk(outputs, lambda value: value.is_constant)
    filled_in(tuple((value.shape, value.op) for value in values if not value.is_constant), note)
    numbers = shape_env.evaluator(sizes)(*point)
    if numbers is None:
        return None
    number, new = dict(zip(sizes, numbers, strict=True)).__getitem__, dict(feeds)
    for value in values:
        if value not in new and not value.is_constant:
            op, shape = filled_in((value.op, value.shape), number)
            inputs = tuple(new.get(x, x) for x in value.inputs)
            if isinstance(op, ShapeTensor):
                new[value] = constant(op.contents, value.dtype)
            else:
                new[value] = empty(value.dtype, shape) if 0 in shape else Value(value.dtype, shape, op, inputs)
    return evaluate([new.get(output, output) for output in outputs])


def compare(case, size):
    """Make every axis of one size symbolic, and compare with exact traces. Return how many sizes were accepted."""
    model = onnx.load_model_from_string(case.model)
    graph = load(model)
    feeds = {info.name: array for info, array in zip(model.graph.input, case.data_sets[0][0], strict=False)}
    arrays, call = FeedBinder(graph).bind(None, feeds)
    # Short vectors of integers are mostly shapes and axes, which a model would hold as constants.
    fixed = [x.size == 0 or x.dtype.kind == "O" or x.ndim == 0 or (x.ndim == 1 and x.dtype == np.int64) for x in arrays]

    def resized(length):
        shapes = [
            x.shape if f else tuple(length if n == size else n for n in x.shape)
            for x, f in zip(arrays, fixed, strict=True)
        ]
        return [np.resize(x, shape) for x, shape in zip(arrays, shapes, strict=True)]

    def exactly(given):
        exact = [x if f else placeholder(x.dtype, x.shape) for x, f in zip(given, fixed, strict=True)]
        return evaluate(traced(graph, exact, call), {x: y.data for x, y in zip(exact, given, strict=True)})

    shape_env, shapes, sources = infer_symbolic_shapes(
        [[x.shape for x in resized(length)] for length in (size + 1, size)]
    )
    inputs = [constant(x) if f else placeholder(x.dtype, s) for x, f, s in zip(arrays, fixed, shapes, strict=True)]
    try:
        outputs = traced(graph, inputs, call) if sources else []
    except Exception:  # noqa: BLE001 - the runtime then plans for exact sizes
        return 0
    accepted = 0
    for length in sorted({size, 2, size + 1, size + 4}) if outputs else ():
        given = list(map(constant, resized(length)))
        try:
            actual = computed_at(outputs, zip(inputs, given, strict=True), shape_env, [length])
        except IndexingError:
            with pytest.raises(IndexingError):
                exactly(given)
            continue
        if actual is not None:
            for got, wanted in zip(actual, exactly(given), strict=True):
                assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), (case.name, size, length)
                got, wanted = (x if x.dtype.kind in "Obiu" else x.astype(np.float64) for x in (got, wanted))
                np.testing.assert_array_equal(got, wanted, f"{case.name}: {size} as {length}")
            accepted += length != size
    return accepted


def test_node_tests_with_each_of_their_sizes_symbolic():
    accepted = 0
    for name, case in list(node_cases().items())[::STRIDE]:
        arrays = [x for x in case.data_sets[0][0] if isinstance(x, np.ndarray)]
        if known_failure(name) or "_expanded" in name or sum(x.size for x in arrays) > MAX_ELEMENTS:
            continue
        accepted += sum(compare(case, size) for size in {n for x in arrays for n in x.shape if n > 1})
    assert accepted > 3000 / STRIDE
