import ml_dtypes
import numpy as np
import pytest

from tests.gpu.support import empty, filled, private_device, scale, spy, words
from vkinfer.core.errors import InputError
from vkinfer.gpu import Span


@pytest.mark.parametrize("size", [1, 255, 4095, 4096, 4097, 3 * 4096, 50_001])
def test_bytes_come_back_and_their_neighbours_are_untouched(gpu, size):
    data = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    whole = filled(gpu, np.full(size + 8, 9, np.uint8))
    inner = Span(whole.buffer, 3, size)
    gpu.upload(inner, data)
    np.testing.assert_array_equal(gpu.download(inner), data)
    assert gpu.download(whole).tobytes() == b"\x09" * 3 + data.tobytes() + b"\x09" * 5


@pytest.mark.parametrize(
    "array",
    [np.arange(6).astype(ml_dtypes.bfloat16), np.array(2.5), np.array([True, False]), np.arange(12).reshape(3, 4).T],
    ids=["bfloat16", "scalar", "bool", "transposed"],
)
def test_any_array_is_uploaded_in_row_major_order(gpu, array):
    assert gpu.download(filled(gpu, array)).tobytes() == array.tobytes()


def test_neither_an_upload_nor_a_download_aliases_its_array(gpu):
    data = np.uint32([1, 2])
    span = filled(gpu, data)
    data[:] = 0
    first = words(gpu, span)
    gpu.upload(span, data)
    assert (list(first), list(words(gpu, span))) == ([1, 2], [0, 0])


def test_overlapping_uploads_land_in_order(gpu):
    random = np.random.default_rng(0)
    expected = np.zeros((2, 2000), np.uint8)
    buffers = [filled(gpu, row).buffer for row in expected]
    for value in range(200):
        which, start, size = (int(random.integers(limit)) for limit in (2, 1700, 300))
        expected[which, start : start + size] = value
        gpu.upload(Span(buffers[which], start, size), np.full(size, value, np.uint8))
    np.testing.assert_array_equal([gpu.download(Span(buffer, 0, 2000)) for buffer in buffers], expected)


def test_many_small_uploads_are_one_submission(device, monkeypatch):
    card = private_device(device, map_storage=False)
    submissions = spy(monkeypatch, "vkQueueSubmit")
    spans = [filled(card, np.full(100, index, np.uint32)) for index in range(300)]
    card.synchronize()
    assert len(submissions) == 1
    assert [set(words(card, span)) for span in spans] == [{index} for index in range(300)]


def test_transfers_are_ordered_with_work_that_nobody_waited_for(gpu):
    data = np.arange(20_000, dtype=np.uint32)
    source, result = filled(gpu, data), empty(gpu, data.nbytes)
    gpu.record([scale(result, source, 3)]).submit()
    gpu.upload(source, np.zeros_like(data))
    np.testing.assert_array_equal(words(gpu, result), data * 3)


def test_the_ring_lets_go_of_buffers_once_it_has_filled_them(gpu):
    words(gpu, filled(gpu, np.uint32([1])))
    before = gpu.memory_in_use()
    filled(gpu, np.zeros(10_000, np.uint8))
    gpu.synchronize()
    assert gpu.memory_in_use() == before


def test_bad_transfers_are_refused(gpu, device):
    span = empty(gpu, 8)
    with pytest.raises(InputError, match="9 bytes to a span of 8"):
        gpu.upload(span, np.zeros(9, np.uint8))
    with pytest.raises(InputError, match="Python objects"):
        gpu.upload(span, np.array([None]))
    with pytest.raises(InputError, match="outside a buffer of 8"):
        gpu.download(Span(span.buffer, 4, 8))
    with pytest.raises(InputError, match="another device"):
        device.download(span)
