"""The choice of a token, against the definitions in float64."""

import numpy as np
import pytest

from tests.support.graphs import normal
from vkinfer.generation.sampling import NO_TOKEN, Method, greedy, sample
from vkinfer.runtime import Engine, TracedFunction

LAST_DRAW = 1 - 2.0**-24


@pytest.fixture(scope="module")
def choose(device):
    function = TracedFunction(
        Engine(device), lambda x, m: ([greedy(x[0]) if m is None else sample(x[0], m, x[1])], None)
    )

    def run(logits, draw=None, temperature=1, top_k=None, top_p=1):
        method = None if draw is None else Method(top_k, top_p < 1)
        return function([logits, np.float32([temperature, top_p, draw or 0])], method)[0][0].item()

    return run


def probabilities(logits, temperature=1, top_k=None, top_p=1):
    order = np.argsort(-logits, kind="stable")[:top_k]
    weights = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
    result = np.zeros(logits.size)
    result[order] = weights / weights.sum()
    return result


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_k": 10**6},
        {"top_p": 0.7},
        {"top_k": 5, "top_p": 0.8, "temperature": 2},
    ],
)
def test_evenly_spaced_draws_choose_each_token_as_often_as_it_is_likely(choose, options):
    logits, draws = 4 * normal(1500), 200
    logits[::3] = -np.inf
    chosen = [choose(logits, (number + 0.5) / draws, **options) for number in range(draws)]
    wanted = probabilities(logits, **options)
    np.testing.assert_allclose(np.bincount(chosen, minlength=logits.size) / draws, wanted, rtol=0, atol=1.01 / draws)
    assert all(wanted[[*chosen, choose(logits, 0.0, **options), choose(logits, LAST_DRAW, **options)]] > 0)


def test_the_nucleus_of_a_large_vocabulary_ends_where_it_should(choose):
    logits = (2 * normal(128256)).astype(np.float16)
    rank = np.argsort(-logits, kind="stable").tolist().index(choose(logits, LAST_DRAW, top_p=0.9))
    assert abs(rank + 1 - np.count_nonzero(probabilities(logits, top_p=0.9))) <= 2


def test_greedy_takes_the_first_of_equals(choose):
    assert choose(np.float32([-np.inf, 3, -1, 3])) == 1


@pytest.mark.parametrize("logits", [[0, np.nan, 1, 2], [0, np.inf, 1, 2], [-np.inf] * 4])
def test_logits_that_are_not_finite_choose_nothing(choose, logits):
    logits = np.float32(logits)
    assert [choose(logits), choose(logits, 0.5), choose(logits, 0.5, top_p=0.5)] == [NO_TOKEN] * 3
