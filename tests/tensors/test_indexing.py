import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import vkinfer
from tests.tensors.support import agree, by_reference, counting, on_device

small = st.integers(-3, 2)
bounds = st.none() | st.integers(-5, 5)
items = st.one_of(
    small,
    st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -2])),
    st.sampled_from([None, ..., True, False, slice(None), [], [True, False, True]]),
    st.lists(small, min_size=1, max_size=2),
    hnp.arrays(np.int64, st.sampled_from([(), (2,), (2, 1)]), elements=small),
    hnp.arrays(bool, st.sampled_from([(3,), (3, 4), (4,)])),
)
keys = st.lists(items, max_size=4).map(tuple)


def assigning(key, shape):
    def assign(x):
        x[key] = -1 - counting(*shape)
        return x

    return assign


def check_key(run, key, shape):
    x = counting(*shape)
    try:
        selected = x[key].shape
    except IndexError:
        selected = ()
    else:
        arrays = [np.asarray(item) for item in key if isinstance(item, list | np.ndarray)]
        if 0 in selected and any(array.dtype != bool and array.size for array in arrays):
            return  # NumPy does not always check the indices of an empty selection.
    agree(run, lambda x: x[key], x)
    agree(run, assigning(key, selected), x)
    agree(run, assigning(key, ()), x)


@given(keys, st.sampled_from([(3, 4, 3), (3, 3, 2, 3), (3,), (), (3, 0, 3)]))
@settings(max_examples=400)
def test_any_index_reads_and_writes_as_in_numpy(key, shape):
    check_key(by_reference, key, shape)


@given(keys)
@settings(max_examples=25)
def test_indices_on_the_device(device, key):
    check_key(on_device, key, (3, 4, 3))


def written(x, key, value):
    x[key] = value
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[i[:, None], 1:, i],
        lambda x, i: x[:, i + 4],
        lambda x, i: x[x > 30],
        lambda x, i: x[x < 0],
        lambda x, i: x[:, x[0, :, 0] > 2, 1],
        lambda x, i: x[x[0] > 2],
        lambda x, i: x[x[0, 0]],
        lambda x, i: np.stack(np.where(x % 7 == 0)),
        lambda x, i: written(x, (i, 0, i), x[0, 1]),
        lambda x, i: written(x, x > 30, x[0, 0, 1] * 2),
        lambda x, i: written(x, x > 32, [5, 6, 7]),
        lambda x, i: written(x, np.s_[1:], x[:-1]),
        lambda x, i: written(x, 0, np.ones(5)),
    ],
)
def test_tensors_as_indices_and_values(device, function):
    agree(on_device, function, counting(3, 4, 3), np.array([2, -3, 2]))


@pytest.mark.parametrize("key", [1.5, "a", (..., ...), np.s_[::0], np.s_[1.0:], [0.5], 2**70, (0, 0, 0)])
def test_bad_indices_raise_what_numpy_raises(key):
    with pytest.raises((IndexError, TypeError, ValueError)) as caught:
        by_reference(lambda x: x[key], counting(2, 2))
    assert isinstance(caught.value, vkinfer.InputError)


def test_views_share_storage_but_single_elements_do_not(device):
    t = vkinfer.arange(6.0)
    t.reshape(2, 3).T[::-1][0] += 10
    t[0], t[1] = t[1], t[0]
    assert t.tolist() == [1, 0, 12, 3, 4, 15]
    with pytest.raises(ValueError, match="read-only"):
        np.broadcast_to(t, (2, 6)).fill_(0)
