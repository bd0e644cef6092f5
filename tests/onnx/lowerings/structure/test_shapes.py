"""Reshaping, slicing, padding and generating tensors."""

import numpy as np
import pytest

from tests.support.operators import agrees, floats, i64, integers, refuses, result

BIG = 2**63 - 1


@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((2, 3, 4), (0, -1)),
        ((0, 3, 4), (-1, 12)),
        ((0, 3, 4), (0, 2, 6)),
        ((1, 1), ()),
        ((), (1, -1)),
    ],
)
def test_reshape_copies_and_infers_sizes(run, shape, target):
    agrees(run, "Reshape", [floats(*shape), i64(*target)])


@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("Squeeze", {}),
        ("Squeeze", {"axes": [0]}),
        ("Unsqueeze", {"axes": [4, 0]}),
        ("Slice", {"starts": [1, -3], "ends": [BIG, -1], "axes": [1, 3]}),
        ("Pad", {"pads": [0, 1, 0, 2, 0, 0, 1, -1], "value": 1.5}),
        ("Pad", {"pads": [0, 1, 0, 2, 0, 2, 0, 1], "mode": "reflect"}),
        ("Split", {"axis": 3, "outputs": 2}),
        ("Split", {"axis": 1, "split": [1, 0, 2], "outputs": 3}),
    ],
)
def test_old_opsets_take_attributes(run, op_type, attributes):
    agrees(run, op_type, [floats(1, 3, 1, 4)], opset=9, **attributes)


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(-1, -BIG, -1), (-100, -BIG, -1), (100, 1, -2), (3, 1, 1), (-100, 100, 3), (4, -6, -1), (0, BIG, BIG), (5, 5, -1)],
)
def test_slice_clamps_its_bounds(run, start, end, step):
    agrees(run, "Slice", [floats(2, 5), i64(start), i64(end), i64(-1), i64(step)])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
@pytest.mark.parametrize("pads", [(1, 2, 2, 1), (-1, 2, 1, -1)])
def test_pad_adds_and_removes(run, mode, pads):
    agrees(run, "Pad", [floats(4, 5), i64(*pads)], mode=mode)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_pad_wider_than_the_axis_repeats(run, mode):
    x = floats(3)
    np.testing.assert_array_equal(result(run, "Pad", [x, i64(7, 8)], mode=mode), np.pad(x, (7, 8), mode))


@pytest.mark.parametrize("repeats", [(1, 1, 1), (2, 1, 3), (1, 0, 2)])
def test_tile(run, repeats):
    agrees(run, "Tile", [integers(0, 9, 2, 3, 1), i64(*repeats)])


def test_concat_ignores_the_other_sizes_of_an_empty_input(run):
    x = floats(2, 3)
    np.testing.assert_array_equal(result(run, "Concat", [floats(0, 0), x], axis=1), x)


def test_concat_keeps_the_length_of_empty_inputs(run):
    agrees(run, "Concat", [floats(0, 2), floats(0, 3)], axis=1)


@pytest.mark.parametrize(
    "bounds",
    [
        i64(2**40, 2**40 + 7, 2),
        i64(5, 5, 1),
        i64(5, 0, 1),
        np.int16([-30000, 30000, 9000]),
        np.float32([1, -0.3, -0.25]),
    ],
)
def test_range(run, bounds):
    agrees(run, "Range", list(bounds))


@pytest.mark.parametrize("k", [-BIG, -1, 2, 2**40])
def test_triangle_takes_any_diagonal(run, k):
    x = floats(2, 3, 4)
    np.testing.assert_array_equal(result(run, "Trilu", [x, np.int64(k)]), np.triu(x, max(min(k, 9), -9)))


@pytest.mark.parametrize("indices", [np.int64(-1), np.int32([[0, -3], [2, 2]]), i64()])
def test_gather(run, indices):
    agrees(run, "Gather", [integers(0, 2, 2, 3, 5, dtype=bool), indices], axis=1)


def test_bad_operands_are_named():
    x = floats(2, 3)
    refuses("cannot reshape [2, 3] to [4, -1]", "Reshape", [x, i64(4, -1)])
    refuses("copies an axis", "Reshape", [x, i64(2, 3, 0)])
    refuses("must be a vector", "Expand", [x, np.ones((2, 2), np.int64)])
    refuses("cannot squeeze", "Squeeze", [x, i64(0)])
    refuses("different lengths", "Slice", [x, i64(0, 0), i64(1)])
    refuses("step must not be zero", "Slice", [x, i64(0), i64(1), i64(0), i64(0)])
    refuses("2 equal parts", "Split", [x], axis=1, outputs=2, opset=13)
    refuses("pads has 2 entries", "Pad", [x, i64(1, 1)])
    refuses("an empty axis", "Pad", [floats(0), i64(1, 1)], mode="edge")
    refuses("index 2 is out of range", "Gather", [x, i64(2)])
    refuses("steps of 0", "Range", list(i64(0, 4, 0)))
    refuses("repeats [2]", "Tile", [x, i64(2)])
    refuses("3 channels", "DepthToSpace", [floats(1, 3, 2, 2)], blocksize=2)


WORDS = np.array([["a", "b"], ["c", "d"]], object)


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected"),
    [
        ("Gather", [WORDS, i64(1, 0)], [["c", "d"], ["a", "b"]]),
        ("Pad", [WORDS, i64(0, 1, -1, 0)], [["", "a", "b"]]),
        ("Tile", [WORDS[:1], i64(1, 2)], [["a", "b", "a", "b"]]),
        ("Trilu", [WORDS, np.int64(0)], [["a", "b"], ["", "d"]]),
        ("Where", [np.array([True, False]), WORDS, WORDS[0]], [["a", "b"], ["c", "b"]]),
    ],
)
def test_strings_move_like_numbers(run, op_type, inputs, expected):
    assert result(run, op_type, inputs).tolist() == expected
