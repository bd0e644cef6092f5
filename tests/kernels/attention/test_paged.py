"""Attention over a paged KV cache, and the writes to it."""

import numpy as np
import pytest

from tests.support.graphs import assert_close, make_engine, normal, plan_of, reference, traced
from tests.support.kernel_choices import known_layout_engine, shaders
from vkinfer import ops
from vkinfer.ops.attention.paged import NO_SLOT, PAGE, WriteSlots, attend_to_pages, attend_to_slots
from vkinfer.ops.attention.rotary import Rotation
from vkinfer.runtime import DeviceArray


def paged_batch(spans, heads, key_heads, width, pages, dtype):
    """Return the operands for sequences whose pasts lie in shuffled pages. Every other slot holds NaN."""
    needed = [end // PAGE + 1 for _, end in spans]
    order = iter(np.random.default_rng(0).permutation(sum(needed)))
    cache = np.full((2, key_heads, sum(needed) * PAGE, width), np.nan, dtype)
    tables, slots = np.zeros((len(spans), 2 + pages), np.int32), np.zeros(len(spans), np.int32)
    for row, ((first, end), count) in enumerate(zip(spans, needed, strict=True)):
        tables[row, : 2 + count] = first, end, *[next(order) for _ in range(count)]
        own = (tables[row, 2 : 2 + count, None] * PAGE + np.arange(PAGE)).ravel()
        cache[:, :, own[first:end]] = normal(2, key_heads, end - first, width, seed=row)
        slots[row] = own[end] if end else NO_SLOT
    new = [normal(len(spans), count, width, seed=seed) for seed, count in enumerate((heads, key_heads, key_heads), 9)]
    return *new, cache, tables, slots


@pytest.mark.parametrize(
    ("profile", "traits", "sizes", "options"),
    [
        ("native", {}, (8, 2, 64, 16, np.float16), {}),
        ("native", {"subgroup_size": None}, (6, 2, 20, 16, np.float32), {"softcap": 2.0, "sinks": True}),
        ("wide", {}, (2, 2, 32, 16, np.float32), {"scale": 0.3, "rotation": (12, True)}),
        ("wide", {}, (4, 1, 128, 1024, np.float16), {"sinks": True}),
    ],
)
def test_each_sequence_attends_to_its_own_pages_and_stores_its_token(device, profile, traits, sizes, options):
    check_batch(make_engine(device, profile, **traits), sizes, options, 1e-5)


@pytest.mark.parametrize(
    ("units", "sizes", "options"),
    [
        (128, (8, 2, 64, 32), {}),
        (1, (8, 1, 128, 32), {"softcap": 2.0, "sinks": True}),
        (128, (6, 2, 128, 1024), {"sinks": True}),
        (48, (1, 1, 64, 1024), {"scale": 0.3, "rotation": (32, False)}),
        (128, (4, 2, 128, 32), {"rotation": (64, False)}),
        (128, (4, 2, 128, 32), {"rotation": (64, True)}),
        (128, (4, 2, 64, 32), {"rotation": (8, True)}),
    ],
)
def test_on_cooperative_matrices(device, units, sizes, options):
    plan = check_batch(known_layout_engine(device, compute_units=units), (*sizes, np.float16), options, 1e-2)
    assert "attention_paged_coopmat" in shaders(plan)


def check_batch(engine, sizes, options, tolerance):
    spans = [(0, 1), (0, 0), (5, 37), (0, 16), (7, 7), (15, 200 + sizes[3])]
    q, k, v, cache, tables, slots = paged_batch(spans, *sizes)
    options = options | {"sinks": ops.constant(normal(sizes[0])) if "sinks" in options else None}
    stored = k
    if "rotation" in options:
        pairs, interleaved = options["rotation"]
        angles = 3 * normal(len(spans), 1, pairs)
        options["rotation"] = Rotation(ops.constant(np.cos(angles)), ops.constant(np.sin(angles)), interleaved)
        (stored,) = reference(options["rotation"], k)

    def attention(*operands):
        return attend_to_pages(*operands, **options)

    on_device = DeviceArray.upload(engine.device, cache)
    (actual,) = traced(engine, attention)(q, k, v, on_device, tables, slots)
    assert_close(actual, *reference(attention, q, k, v, cache, tables, slots), tolerance)
    assert_close(on_device.numpy(), WriteSlots().reference(cache, stored, v, slots), 0 if stored is k else tolerance)
    return plan_of(attention, q, k, v, cache, tables, slots, target=engine.target)


@pytest.mark.parametrize(("profile", "width", "window"), [("native", 16, None), ("minimal", 6, 9)])
def test_a_run_of_tokens_attends_as_it_would_to_a_dense_cache(device, profile, width, window):
    q, k, v = (normal(1, heads, 30, width, seed=seed) for seed, heads in enumerate((4, 2, 2)))
    context = np.random.default_rng(0).permutation(3 * PAGE)[:30].astype(np.int32)
    cache = np.full((2, 2, 3 * PAGE, width), np.nan, np.float32)
    cache[:, :, context[:19]] = np.concatenate([k, v])[:, :, :19]
    new = [x[0, :, 19:].swapaxes(0, 1) for x in (q, k, v)]
    run = traced(make_engine(device, profile), lambda *operands: attend_to_slots(*operands, window=window))
    (actual,) = run(*new, DeviceArray.upload(device, cache), context, context[19:])
    (dense,) = reference(lambda *x: ops.attend(*x, causal=True, window=(window and window - 1, None)), q, k, v)
    assert_close(actual, dense[0, :, 19:].swapaxes(0, 1).reshape(11, -1), 1e-5)
