import gc
import threading

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule, run_state_machine_as_test

import vkinfer
from tests.gpu.support import private_device
from tests.support.graphs import whole
from vkinfer.tensors import execution


@pytest.fixture(scope="module", params=["native", "staged"])
def own_device(request, device):
    """Tensors go to a device that no other test uses: once as it is, and once treated as a discrete card."""
    own = private_device(device, map_storage=request.param == "native")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(execution, "_devices", {})
        patch.setattr(execution, "open_device", lambda _: own)
        yield own


@pytest.fixture(autouse=True)
def _no_garbage(own_device):
    gc.collect()
    assert live() == (0, 0)


def live():
    memory = vkinfer.memory()
    return memory.live_bytes, memory.buffers


def test_reading_neither_releases_nor_moves_storage():
    t = vkinfer.tensor(whole(100))
    before = vkinfer.memory()
    first = t.numpy()
    first[:] = 9
    np.testing.assert_array_equal(np.asarray(t * 2 + t), 3 * whole(100))
    after = vkinfer.memory()
    assert (after.uploads, after.live_bytes, after.buffers) == (before.uploads, 400, 1)
    assert (after.downloads, after.downloaded_bytes) == (before.downloads + 2, before.downloaded_bytes + 800)


def test_views_share_counted_storage_and_outlive_their_parent():
    parent = vkinfer.tensor(whole(6, 10))
    row, flat = parent[2], parent.reshape(-1)
    assert live() == (240, 1)
    parent.dispose()
    flat.dispose()
    vkinfer.full((6, 10), 5.0)
    np.testing.assert_array_equal(row.numpy(), whole(6, 10)[2])
    assert live() == (240, 1)
    del row
    assert live() == (0, 0)


@pytest.mark.parametrize(
    "use",
    [np.asarray, np.exp, np.sum, np.from_dlpack, lambda t: t[:1], lambda t: t.fill_(0), lambda t: t.T, vkinfer.tensor],
)
def test_dispose_is_idempotent_and_use_after_it_raises(use):
    t = vkinfer.ones(3)
    t.numpy()
    t.dispose()
    t.dispose()
    with pytest.raises(vkinfer.InputError, match="disposed"):
        use(t)
    assert repr(t) == "Tensor(<disposed>, shape=(3,), dtype=float32)"


def test_disposing_while_work_is_in_flight_spoils_no_result(own_device):
    x, results = whole(256, 256), []
    for number in range(6):
        t = vkinfer.tensor(x + number)
        results.append(t @ t)
        t.dispose()
    assert own_device.queue.in_flight
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result.numpy(), (x + number) @ (x + number))


def test_the_memory_of_disposed_tensors_returns_to_the_driver():
    vkinfer.zeros(1).numpy()
    before, t = vkinfer.memory(), vkinfer.zeros(17 << 20)
    assert vkinfer.memory().reserved_bytes >= before.reserved_bytes + t.nbytes
    t.dispose()
    assert vkinfer.memory().reserved_bytes == before.reserved_bytes


def test_a_column_of_a_large_tensor_is_read_without_the_rest():
    t, before = vkinfer.tensor(whole(300, 300)), vkinfer.memory().downloaded_bytes
    np.testing.assert_array_equal(t[:, 7].numpy(), whole(300, 300)[:, 7])
    assert vkinfer.memory().downloaded_bytes - before == 1200


def test_threads_share_a_device():
    totals = {}

    def count(step):
        t = vkinfer.zeros(64)
        for _ in range(100):
            t = t + vkinfer.tensor(np.full(64, step, np.float32))
        totals[step] = set(t.tolist())

    threads = [threading.Thread(target=count, args=[step]) for step in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {1: {100}, 2: {200}, 3: {300}}


def owner(array):
    return array if array.base is None else array.base


class Lifetimes(RuleBasedStateMachine):
    """Each tensor has a twin in NumPy, whose views share memory in the same way."""

    pairs = Bundle("pairs")

    def __init__(self):
        super().__init__()
        self.alive = {}

    def keep(self, tensor, array):
        self.alive[id(tensor)] = tensor, array
        return tensor, array

    @rule(target=pairs, rows=st.sampled_from([0, 4, 40]), seed=st.integers(0, 9))
    def create(self, rows, seed):
        array = whole(rows, 8, seed=seed).copy()
        return self.keep(vkinfer.tensor(array), array)

    @rule(target=pairs, pair=pairs, key=st.sampled_from([np.s_[1:], np.s_[:-1], np.s_[::-1], np.s_[:, ::2]]))
    def slice(self, pair, key):
        return self.keep(pair[0][key], pair[1][key])

    @rule(target=pairs, pair=pairs)
    def transpose(self, pair):
        return self.keep(pair[0].T, pair[1].T)

    @rule(target=pairs, pair=pairs)
    def reshape(self, pair):
        return self.keep(pair[0].reshape(pair[0].size, 1), pair[1].reshape(pair[1].size, 1))

    @rule(target=pairs, pair=pairs)
    def compute(self, pair):
        return self.keep(pair[0] + pair[0], np.add(pair[1], pair[1], order="C"))

    @rule(pair=pairs)
    def read(self, pair):
        np.testing.assert_array_equal(pair[0].numpy(), pair[1])

    @rule(pair=pairs, number=st.integers(0, 2))
    def fill(self, pair, number):
        pair[0].fill_(number)
        pair[1].fill(number)

    @rule(pair=pairs, other=pairs)
    def write(self, pair, other):
        rows, columns = np.minimum(pair[1].shape, other[1].shape)
        pair[0][:rows, :columns].copy_from(other[0][:rows, :columns])
        pair[1][:rows, :columns] = other[1][:rows, :columns].copy()

    @rule(pair=consumes(pairs))
    def dispose(self, pair):
        del self.alive[id(pair[0])]
        pair[0].dispose()
        pair[0].dispose()
        with pytest.raises(vkinfer.Error):
            pair[0].numpy()

    @invariant()
    def storage_is_counted_once(self):
        owners = {id(owner(array)): owner(array).nbytes for _, array in self.alive.values()}
        # Not `memory()`, which would wait, and leave no work in flight for the next step.
        assert sorted(nbytes for nbytes, _ in execution.device_for(None).stats.live.values()) == sorted(owners.values())

    def teardown(self):
        for tensor, array in self.alive.values():
            np.testing.assert_array_equal(tensor.numpy(), array)
            tensor.dispose()
        assert live() == (0, 0)


def test_any_mix_of_uses_matches_numpy_and_ends_at_zero_live_bytes():
    run_state_machine_as_test(Lifetimes, settings=settings(max_examples=25, stateful_step_count=30))
