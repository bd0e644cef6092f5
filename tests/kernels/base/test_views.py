"""Strided views against NumPy's, and the arithmetic by which shaders address them."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.encoding import Mode, binding_of, divisor, quad_mode
from vkinfer.kernels.base.storage import Storage, View


def addresses(view):
    grid = np.indices(view.shape, np.int64)
    return view.offset + np.tensordot(np.array(view.strides), grid, 1)


@st.composite
def views(draw):
    """A view, and the same steps applied to an array whose elements are their own addresses."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 4, 8]), min_size=1, max_size=4))
    view = View.dense(Storage(FLOAT32, math.prod(shape)), shape)
    array = np.arange(view.size).reshape(shape)
    for step in draw(st.lists(st.sampled_from(["transpose", "slice", "broadcast"]), max_size=3)):
        if step == "transpose":
            order = draw(st.permutations(range(array.ndim)))
            view, array = view.transposed(order), array.transpose(order)
        elif step == "slice":
            axis = draw(st.integers(0, array.ndim - 1))
            start, stride = draw(st.integers(0, array.shape[axis] - 1)), draw(st.sampled_from([1, 2, -1]))
            array = array[(slice(None),) * axis + (slice(start, None, stride),)]
            view = view.sliced(axis, start, array.shape[axis], stride)
        else:
            array = np.broadcast_to(array, (2, *(4 if size == 1 else size for size in array.shape)))
            view = view.broadcast(array.shape)
    return view, array


@given(views())
def test_views_address_what_numpy_does(pair):
    view, array = pair
    np.testing.assert_array_equal(addresses(view), array)
    np.testing.assert_array_equal(addresses(view.merged()).ravel(), array.ravel())
    assert view.bounds == (array.min(), array.max() + 1)
    assert view.is_whole == (array.ravel().tolist() == list(range(view.storage.size)))


@given(views(), st.lists(st.sampled_from([1, 2, 3, 4]), max_size=3))
def test_a_reshape_needs_a_copy_just_when_numpy_does(pair, sizes):
    view, array = pair
    shape = []
    for size in sizes:
        shape += [size] if view.size // math.prod(shape) % size == 0 else []
    expected = array.reshape(*shape, -1)
    reshaped = view.reshaped(expected.shape)
    assert (reshaped is not None) == np.shares_memory(expected, array)
    if reshaped is not None:
        np.testing.assert_array_equal(addresses(reshaped), expected)


@given(st.permutations(range(4)))
def test_memory_order_recovers_the_order_of_a_dense_view(order):
    view = View.dense(Storage(FLOAT32, 120), (2, 3, 4, 5), order)
    assert view.memory_order == tuple(order)
    assert view.transposed(order).is_whole


@given(views(), st.booleans())
def test_quad_modes_describe_the_addresses(pair, writes):
    view, array = pair
    mode, flat = quad_mode(view.merged(), writes=writes), array.ravel().tolist()
    for quad in (flat[start : start + 4] for start in range(0, len(flat), 4)):
        if mode == Mode.REPEATED:
            assert len(set(quad)) == 1
        elif mode == Mode.CONTIGUOUS:
            assert quad[0] % 4 == 0
            assert quad == list(range(quad[0], quad[0] + len(quad)))
            assert len(quad) == 4 or not writes or quad[-1] + 1 == view.storage.size


@given(views(), st.sampled_from([16, 64, 256]))
def test_a_binding_is_aligned_and_holds_whole_vectors(pair, alignment):
    view, array = pair
    storage, start, stop = binding_of(view, Traits(offset_alignment=alignment))
    assert start % alignment == 0
    assert start <= array.min() // 8 * 32
    assert (array.max() // 8 + 1) * 32 <= stop <= storage.nbytes


@given(st.integers(1, 300) | st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_a_divisor_divides_in_32_bits(size, number):
    _, multiplier, shift = divisor(size)
    assert 0 <= multiplier < 2**32
    assert shift < 32
    last_multiple = (2**31 - 1) // size * size
    for n in (number, size - 1, size, last_multiple - 1, last_multiple, 2**31 - 1):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // size
