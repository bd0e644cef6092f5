"""A run never changes its feeds, and writing to a result changes nothing else."""

import numpy as np
import pytest
from onnx import helper

import vkinfer
from tests.support.graphs import normal
from tests.support.models import make_model, onnxruntime_session

pytestmark = pytest.mark.device

ROW = np.ones((1, 4), np.float32)


@pytest.fixture
def appending():
    """A model that returns a concatenation under two names, and one of its feeds unchanged."""
    nodes = [
        helper.make_node("Concat", ["past", "row"], ["present"], axis=0),
        helper.make_node("Identity", ["present"], ["again"]),
        helper.make_node("Identity", ["memory"], ["same"]),
    ]
    model = make_model(nodes, dict.fromkeys(["past", "row", "memory"], ROW), ["present", "again", "same"])
    with vkinfer.InferenceSession(model) as session:
        yield lambda past, memory: session.run(None, {"past": past, "row": ROW, "memory": memory}, as_tensors=True)


@pytest.mark.parametrize("written", range(5))
def test_writing_to_a_feed_or_a_result_changes_only_it_and_its_views(appending, written):
    past, memory = vkinfer.tensor(normal(2, 4)), vkinfer.tensor(normal(3, 4))
    for _ in range(5):
        tensors = [past, memory, *appending(past, memory)]
        expected = [tensor.numpy() for tensor in tensors]
        np.testing.assert_array_equal(expected[2], np.concatenate([expected[0], ROW]))
        view = tensors[written][:2]
        tensors[written] *= 2
        view[0] = 7
        expected[written] *= 2
        expected[written][0] = 7
        for tensor, array in zip(tensors, expected, strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array)
        np.testing.assert_array_equal(view.numpy(), expected[written][:2])
        past, memory = tensors[2], tensors[4]


def test_appending_takes_no_new_memory(appending):
    kept, memory = [vkinfer.tensor(normal(2, 4))], vkinfer.tensor(normal(3, 4))
    for _ in range(3):
        kept.append(appending(kept[-1], memory)[0])
    before = vkinfer.memory().buffers
    for _ in range(10):
        kept.append(appending(kept[-1], memory)[0])
    assert vkinfer.memory().buffers == before


@pytest.mark.parametrize("lengths_on_device", [False, True])
@pytest.mark.parametrize("behind", [[3, 3], [0, 2]], ids=["rewind", "padding"])
def test_grouped_attention_leaves_its_past_as_it_was(behind, lengths_on_device):
    nodes = [
        helper.make_node("Shape", ["keys"], ["earlier"], start=2, end=3),
        helper.make_node("Add", ["earlier", "one"], ["sum"]),
        helper.make_node("Cast", ["sum"], ["total"], to=6),
        helper.make_node(
            "GroupQueryAttention",
            ["q", "k", "v", "keys", "values", "lengths", "total"],
            ["y", "new_keys", "new_values"],
            domain="com.microsoft",
            num_heads=1,
            kv_num_heads=1,
        ),
    ]

    def feeds_for(keys, values, lengths):
        new = {name: normal(2, 1, 8, seed=keys.shape[2] + seed) for seed, name in enumerate("qkv")}
        return new | {"keys": keys, "values": values, "lengths": np.int32(lengths)}

    caches = [normal(2, 1, 4, 8), normal(2, 1, 4, 8, seed=1)]
    model = make_model(nodes, feeds_for(*caches, [4, 4]), ["y", "new_keys", "new_values"], {"one": np.int64(1)})
    session, reference = vkinfer.InferenceSession(model), onnxruntime_session(model)

    def step(caches, behind):
        before = [cache.numpy() for cache in caches]
        lengths = caches[0].shape[2] - np.int32(behind)
        feeds = feeds_for(*caches, lengths) | ({"lengths": vkinfer.tensor(lengths)} if lengths_on_device else {})
        y, *present = session.run(None, feeds, as_tensors=True)
        expected = reference.run(None, feeds_for(*before, lengths))
        np.testing.assert_allclose(y.numpy(), expected[0], atol=1e-5)
        for row, length in enumerate(lengths):
            np.testing.assert_array_equal(present[0].numpy()[row, :, : length + 1], expected[1][row, :, : length + 1])
        for cache, array in zip(caches, before, strict=True):
            np.testing.assert_array_equal(cache.numpy(), array)
        return present

    caches = [vkinfer.tensor(cache) for cache in caches]
    for _ in range(4):
        caches = step(caches, [0, 0])
    branch = step(step(caches, behind), behind)
    before = vkinfer.memory().buffers
    trunk = step(caches, [0, 0])
    assert vkinfer.memory().buffers == before
    step(trunk, [0, 0])
    step(branch, behind)
