"""`generate` with a tiny random T5."""

import numpy as np
import pytest

import vkinfer
from tests.support.graphs import reference
from tests.support.seq2seq import GATED, write_t5
from vkinfer.generation.loading import open_folder
from vkinfer.generation.loading.decoders import load_decoder

pytestmark = pytest.mark.device
SOURCES = [[270, 17, 5, 288, 261, 100, 289, 33, 266, 280, 1], [9, 0, 1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_t5(tmp_path_factory.mktemp("t5"), **GATED, eos_token_id=None)


@pytest.fixture(scope="module")
def model(folder, device):
    with vkinfer.LanguageModel(folder) as model:
        yield model


def greedy(folder, source, count, penalty=1):
    """Each token comes from a pass in NumPy over all before it."""
    t5, tokens = load_decoder(open_folder(folder), "float32"), [0]
    for _ in range(count):
        ((logits,),) = reference(lambda *x: t5.start(*x)[0], np.array(source, np.int32), np.array(tokens, np.int32))
        logits[tokens] = np.where(logits > 0, logits / penalty, logits * penalty)[tokens]
        tokens.append(int(logits.argmax()))
    return tokens[1:]


def test_requests_that_take_turns_and_are_suspended_give_the_greedy_tokens(folder, model):
    generations = [vkinfer.generate(model, source, max_tokens=10, repetition_penalty=9) for source in SOURCES]
    for generation in generations:
        next(generation)
    model.clear_cache()
    for generation, source in zip(generations, SOURCES, strict=True):
        "".join(generation)
        assert generation.tokens == greedy(folder, source, 10, 9)
        assert (generation.prompt_tokens, generation.cached_tokens) == (len(source), 0)


def test_prompts_that_are_empty_or_too_long_are_refused(model):
    for prompt, message in [("", "empty"), ([5] * 32, "context length is 32")]:
        with pytest.raises(vkinfer.InputError, match=message):
            vkinfer.generate(model, prompt)


def test_a_configuration_that_the_weights_do_not_match_is_refused(tmp_path):
    for options, message in [({"num_layers": 1}, "has no use"), ({"tie_word_embeddings": False}, "lm_head")]:
        with pytest.raises(vkinfer.Error, match=message):
            vkinfer.LanguageModel(write_t5(tmp_path, **options))
