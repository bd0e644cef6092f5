"""Batching, paging, prefix reuse and failures, on a toy architecture whose every token is checked against NumPy."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from unittest import mock

import numpy as np
import pytest

from tests.support.decoding import counting_work
from tests.support.graphs import make_engine, normal
from vkinfer import Error, ops
from vkinfer.core.errors import OutOfMemoryError
from vkinfer.generation import paged_cache, scheduler
from vkinfer.generation.architecture import AttentionLayer
from vkinfer.generation.downloads import Download
from vkinfer.generation.driver import Driver
from vkinfer.generation.paged import PagedDecoder
from vkinfer.generation.request import Sampling

VOCABULARY, WIDTH, WINDOW, SWITCH, POISON = 64, 8, 20, 150, 63
WORDS, PLACES, HEAD = normal(VOCABULARY, WIDTH, seed=1), normal(2, 400, WIDTH, seed=2), normal(WIDTH, 60, seed=3)
WORDS[POISON] = np.nan


class Toy:
    """A layer that sees everything, and one with a window. Past `SWITCH`, all tokens have other positions."""

    layers, switches, nbytes = (AttentionLayer(1, WIDTH), AttentionLayer(1, WIDTH, WINDOW)), (SWITCH,), 0

    def __call__(self, batch):
        words = ops.take(ops.constant(WORDS), batch.tokens)
        x = words + ops.take(ops.constant(PLACES[batch.switches_passed]), batch.positions, checked=True)
        for layer in range(2):
            heads = ops.unsqueeze(x, [1])
            x = x + batch.attend(layer, ops.flip(heads, [2]), heads, heads)
        return ops.matmul(batch.last_rows(x), ops.constant(HEAD))


def logits_after(tokens):
    x, distances = WORDS[tokens] + PLACES[int(len(tokens) > SWITCH), : len(tokens)], np.arange(len(tokens))
    distances = distances[:, None] - distances
    for window in (np.inf, WINDOW):
        weights = np.exp(x[:, ::-1].astype(float) @ x.T / WIDTH**0.5) * ((distances >= 0) & (distances < window))
        x = x + weights / weights.sum(1, keepdims=True) @ x
    return x[-1] @ HEAD


def assert_greedy(prompt, tokens, count):
    assert len(tokens) == count
    for index, token in enumerate(tokens):
        logits = logits_after(prompt + tokens[:index])
        assert logits[token] > logits.max() - 1e-3


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(0, 60, length).tolist()


def read(continuation):
    return [chosen.token for chosen in continuation]


def pages_in_use(driver):
    return [pool.used for pool in driver.scheduler.decoder.cache.pools]


@pytest.fixture(scope="module")
def decoder(device):
    return PagedDecoder(Toy(), make_engine(device), max_tokens=256)


@pytest.fixture
def driver(decoder, monkeypatch):
    """Its cache has 16 pages, and it reads prompts in runs of 40 tokens."""
    monkeypatch.setattr(scheduler, "CHUNK", 40)
    monkeypatch.setattr(scheduler, "SHARED_CHUNK", 40)
    monkeypatch.setattr(paged_cache, "CHUNK", 40)
    decoder.clear()
    driver = Driver(decoder, 4)
    yield driver
    assert (pages_in_use(driver), driver.scheduler.requests) == ([0, 0], {})


@pytest.fixture
def steps(decoder):
    """The number of sequences and of tokens from each, for every step."""
    sizes, step = [], decoder.step
    with mock.patch.object(decoder, "step", lambda x, feed: sizes.append((len(x), feed.length)) or step(x, feed)):
        yield sizes


def test_a_long_prompt_is_read_in_chunks_and_a_window_drops_what_it_has_passed(driver, steps):
    prompt = prompt_of(121)
    continuation = driver.continuation(prompt, 40)
    tokens = read(islice(continuation, 10))
    assert steps[:5] == [(1, 40)] * 3 + [(1, 1)] * 2
    assert pages_in_use(driver) == [9, 3]
    assert_greedy(prompt, tokens + read(continuation), 40)
    assert continuation.finish_reason == "length"


def test_steady_steps_are_queued_ahead_trace_nothing_and_bring_back_only_tokens(driver, steps, device):
    continuation = driver.continuation(prompt_of(5), 60)
    read(islice(continuation, 10))
    before = device.stats.downloads.nbytes
    with counting_work() as work:
        read(islice(continuation, 40))
    assert (work, device.stats.downloads.nbytes, len(steps)) == ({}, before + 40 * 4, 51)


def test_batched_requests_give_what_they_give_alone(driver, steps):
    settings = [
        Sampling(),
        Sampling(4, seed=1),
        Sampling(4, top_k=9, top_p=0.9, seed=2),
        Sampling(frequency_penalty=9, vocabulary_size=VOCABULARY),
        Sampling(4, seed=3),
    ]
    requests = [(prompt_of(3 + 7 * n), 18 - 3 * n, sampling) for n, sampling in enumerate(settings)]
    alone = [read(driver.continuation(*request)) for request in requests]
    assert max(steps)[0] == 1
    assert list(map(read, [driver.continuation(*request, reuse=False) for request in requests])) == alone
    assert max(steps)[0] == 4
    assert len({tuple(tokens[:6]) for tokens in alone}) == len(alone)


def test_a_prefix_is_read_once_while_its_first_user_runs_and_after_it(driver):
    shared = prompt_of(70)
    first, second = (driver.continuation([*shared, token], 12) for token in (1, 2))
    answer = read(first)
    assert_greedy([*shared, 2], read(second), 12)
    later = [*shared, 1, *answer, 5, 6]
    turn, fresh, other = (
        driver.continuation(later, 3),
        driver.continuation(later, 3, reuse=False),
        driver.continuation([59 - shared[0], *shared[1:]], 1),
    )
    assert_greedy(later, read(turn), 3)
    read(fresh), read(other)
    assert [each.cached_tokens for each in (first, second, turn, fresh, other)] == [0, 64, 80, 0, 0]


def test_requests_that_outgrow_the_cache_together_are_preempted_and_resumed(driver, decoder):
    prompts = [prompt_of(40, seed) for seed in range(4)]
    with mock.patch.object(decoder, "open", side_effect=decoder.open) as opened:
        answers = list(map(read, [driver.continuation(prompt, 60) for prompt in prompts]))
    assert opened.call_count > 4
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(prompt, answer, 60)


@pytest.mark.parametrize(("length", "count"), [(300, 1), (250, 20)])
def test_a_request_that_cannot_fit_fails_alone(driver, length, count):
    large, small = driver.continuation(prompt_of(length), count), driver.continuation([1, 2], 5)
    with pytest.raises(OutOfMemoryError, match="no room for a KV cache of"):
        read(large)
    assert_greedy([1, 2], read(small), 5)


def test_a_request_with_nan_harms_no_other_and_leaves_nothing_to_reuse(driver):
    prompt = prompt_of(36)
    good, bad = driver.continuation([1, 2], 20), driver.continuation([*prompt, POISON, 1], 5)
    with pytest.raises(Error, match="logits are not finite"):
        read(bad)
    assert_greedy([1, 2], read(good), 20)
    assert_greedy(prompt, read(driver.continuation(prompt, 5)), 5)


def test_a_batch_that_fails_is_tried_again_one_by_one(driver, decoder):
    step = decoder.step

    def failing(caches, feed):
        if any(cache.length + feed.length > 33 for cache in caches):
            raise Error("at 33")
        return step(caches, feed)

    with mock.patch.object(decoder, "step", failing):
        good, bad = driver.continuation([1, 2], 20), driver.continuation(prompt_of(30), 9)
        assert_greedy([1, 2], read(good), 20)
        assert len(read(islice(bad, 4))) == 4
        with pytest.raises(Error, match="at 33"):
            next(bad)


def test_a_stalled_reader_gives_up_its_pages_and_a_dropped_one_ends(driver):
    driver.scheduler._lead = 8
    stalled, dropped, active = (driver.continuation(prompt_of(20, seed), 30) for seed in range(3))
    next(dropped)
    del dropped
    assert_greedy(prompt_of(20, 2), read(active), 30)
    assert (pages_in_use(driver), len(driver.scheduler.requests)) == ([0, 0], 1)
    assert_greedy(prompt_of(20, 0), read(stalled), 30)


def test_ctrl_c_in_one_reader_leaves_the_others_right(driver):
    first, second = (driver.continuation(prompt_of(20, seed), 12) for seed in range(2))
    tokens = read(islice(first, 4))
    with mock.patch.object(Download, "wait", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        next(first)
    assert_greedy(prompt_of(20, 1), read(second), 12)
    assert_greedy(prompt_of(20, 0), tokens + read(first), 12)


def test_cancelling_wakes_a_reader_that_waits_in_another_thread(driver):
    continuation = driver.continuation([1, 2], 5)
    with driver._driving, ThreadPoolExecutor(1) as pool:
        threading.Timer(0.05, continuation.cancel).start()
        assert pool.submit(read, continuation).result(20) == []
    assert continuation.finish_reason == "cancelled"
    read(driver.continuation([1], 1))


def test_threads_that_come_and_go_get_right_answers(driver):
    def client(seed):
        choices = random.Random(seed)
        prompt, count = prompt_of(32)[: choices.choice([0, 32])] + prompt_of(choices.randint(1, 50), seed), 25
        continuation, wanted = driver.continuation(prompt, count), choices.choice([count, count, 3])
        tokens = read(islice(continuation, wanted))
        continuation.cancel()
        return prompt, tokens, wanted

    with ThreadPoolExecutor(7) as pool:
        for result in list(pool.map(client, range(20), timeout=120)):
            assert_greedy(*result)
    read(driver.continuation([1], 1))


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["native", "minimal"])
def test_the_cache_grows_with_use_and_keeps_its_contents(device, monkeypatch, profile):
    monkeypatch.setattr(paged_cache, "FIRST_TOKENS", 32)
    monkeypatch.setattr(Toy, "nbytes", device.info.memory_bytes * (profile == "minimal"))
    decoder, prompt = PagedDecoder(Toy(), make_engine(device, profile)), prompt_of(20)
    driver = Driver(decoder)
    assert_greedy(prompt, read(driver.continuation(prompt, 90)), 90)
    longer = prompt + prompt_of(110)
    assert_greedy(longer, read(driver.continuation(longer, 3)), 3)
    assert decoder.batches == (profile == "native")
    assert 132 <= decoder.cache.arrays[0].shape[2] <= 200


def test_plans_for_an_outgrown_cache_give_up_their_memory(device, monkeypatch):
    monkeypatch.setattr(paged_cache, "FIRST_TOKENS", 32)
    decoder, prompt = PagedDecoder(Toy(), make_engine(device)), prompt_of(20)
    driver = Driver(decoder)
    read(driver.continuation(prompt, 1))
    first = decoder.engine.plans.latest.work.segment
    model = next(x.work.segment for (x,) in decoder.engine.plans.roots.values() if x.work.segment is not first)
    assert model.memory is not None
    assert_greedy(prompt_of(60), read(driver.continuation(prompt_of(60), 2)), 2)
    assert model.memory is None
