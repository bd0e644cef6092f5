"""Loading safetensors and GGUF. Unless a test has an engine, its logits come from the NumPy reference."""

import contextlib
import json
import struct
from types import SimpleNamespace

import gguf
import ml_dtypes
import numpy as np
import pytest

from tests.support.checkpoints import (
    LLAMA,
    PROMPT,
    SENTENCEPIECE,
    WholeSequence,
    as_gguf,
    llama_tensors,
    logits_of,
    write_gguf,
    write_safetensors,
)
from tests.support.graphs import assert_close, make_engine, plan_of
from tests.support.kernel_choices import LARGE
from tests.support.language import TEMPLATE, write_files
from tests.support.plans import constant_storages
from vkinfer.core.errors import Error, InputError, ModelError, OutOfMemoryError, UnsupportedError
from vkinfer.core.graph import digest
from vkinfer.generation.chat import Chat
from vkinfer.generation.checkpoints import tensors as file_tensors
from vkinfer.generation.families.spec import read_spec
from vkinfer.generation.families.table import FAMILIES
from vkinfer.generation.loading import open_folder
from vkinfer.generation.loading.decoders import check_fits, load_decoder
from vkinfer.generation.vocabulary import Vocabulary
from vkinfer.kernels.base.task import Target


def loaded(path, precision="float32", quantize=None):
    return load_decoder(open_folder(path), precision, quantize)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_safetensors(tmp_path_factory.mktemp("模型 folder"))


def rounded(tensors, kind, tables):
    """Quantise matrices with the `gguf` package, and turn them back into floats."""
    kinds = {name: gguf.GGMLQuantizationType[kind if "layers" in name else tables] for name in tensors}
    return {
        name: gguf.dequantize(gguf.quantize(x, kinds[name]), kinds[name]) if x.ndim > 1 else x
        for name, x in tensors.items()
    }


def test_shards_that_are_read_in_small_pieces_give_the_same(folder, tmp_path, monkeypatch):
    expected = logits_of(folder)
    monkeypatch.setattr(file_tensors, "ELEMENTS_AT_ONCE", 500)
    monkeypatch.setattr(file_tensors, "_RUNS_AT_ONCE", 3)
    np.testing.assert_array_equal(logits_of(write_safetensors(tmp_path, shards=3)), expected)


@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_quantising_while_loading_gives_the_weights_of_gguf_and_8_bit_tables(folder, tmp_path, kind):
    restored = write_safetensors(tmp_path, rounded(llama_tensors(), kind, "Q8_0"))
    assert_close(logits_of(folder, quantize=kind.lower()), logits_of(restored), 1e-4)


@pytest.mark.parametrize(("kind", "parts"), [("F32", 0), ("Q5_0", 8)])
def test_a_converted_model_gives_the_same(tmp_path, monkeypatch, kind, parts):
    monkeypatch.setattr(file_tensors, "ELEMENTS_AT_ONCE", 500)
    write_gguf(tmp_path / "tiny.gguf", *as_gguf(), kind=kind, split_max_tensors=parts)
    files = sorted(tmp_path.iterdir())
    expected = logits_of(write_safetensors(tmp_path / "original", rounded(llama_tensors(), kind, kind)))
    assert len(files) == (3 if parts else 1)
    for source in (tmp_path, files[-1]):
        assert_close(logits_of(source), expected, 1e-4)


def test_a_gguf_file_brings_its_tokenizer_template_and_settings(folder, tmp_path):
    architecture, metadata, tensors = as_gguf()
    write_files(tmp_path, config_json={"eos_token_id": 9}, chat_template_jinja="of another model")
    metadata |= {"general.sampling.temp": 0.5}
    model = open_folder(
        write_gguf(tmp_path / "sha256-1234", architecture, metadata, tensors, SENTENCEPIECE | {"eot_token_id": 2})
    )
    assert (model.stop_tokens, model.context_length, model.vocabulary_size) == ({1, 2}, 64, LLAMA["vocab_size"])
    assert model.settings("generation_config.json")["temperature"] == 0.5
    assert model.settings("tokenizer_config.json")["chat_template"] == TEMPLATE
    assert Chat(model).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    text = "ab a<|user|>b é語"
    ours, original = (
        Vocabulary(each).encode(text, None, add_special_tokens=True) for each in (model, open_folder(folder))
    )
    assert ours == original


@pytest.mark.parametrize(
    ("dtype", "precision", "quantize", "bits"),
    [
        (ml_dtypes.bfloat16, "float32", None, 16),
        (ml_dtypes.bfloat16, "float16", None, 16),
        (np.float16, "float32", None, 16),
        (np.float32, "float32", "q8_0", 8.5),
    ],
)
def test_all_plans_share_one_compact_copy_of_the_weights(tmp_path, dtype, precision, quantize, bits):
    tensors = {name: x.astype(dtype) for name, x in llama_tensors().items() if name != "lm_head.weight"}
    decoder = loaded(write_safetensors(tmp_path, tensors, tie_word_embeddings=True), precision, quantize)
    target, held = Target(LARGE, half=precision == "float16"), {}
    for tokens in (PROMPT[:1], PROMPT):
        plan = plan_of(lambda x: decoder(WholeSequence(decoder, x)), tokens, target=target)
        held |= {(digest(x.constant), x.narrowed): x.nbytes for x in constant_storages(plan)}
    assert decoder.nbytes == sum(x.size * (bits / 8 if x.ndim > 1 else 4) for x in tensors.values())
    assert 0.98 < sum(held.values()) / decoder.nbytes < 1.05


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model_type": "mamba", "auto_map": {"AutoModel": "code.Model"}}, UnsupportedError, "'mamba'.*builds llama"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "another library has quantised"),
        ({"rope_scaling": {"type": "spiral"}}, UnsupportedError, "RoPE scaling 'spiral'"),
        ({"rope_scaling": {"type": "linear", "factor": 2, "alpha": 9}}, UnsupportedError, "sets alpha to 9"),
        ({"rope_scaling": {"type": "linear"}}, ModelError, "factor .* is missing"),
        ({"rope_interleaved": True}, UnsupportedError, "sets rope_interleaved"),
        ({"residual_multiplier": 0.2}, UnsupportedError, "sets residual_multiplier"),
        ({"attn_logit_softcapping": 50.0}, UnsupportedError, "sets attn_logit_softcapping"),
        ({"sliding_window": 8}, UnsupportedError, "sets sliding_window"),
        ({"layer_types": ["full_attention", "conv"]}, UnsupportedError, "type 'conv'"),
        ({"hidden_act": "xielu"}, UnsupportedError, "activation 'xielu'"),
        ({"num_hidden_layers": 10**12}, UnsupportedError, "limits are 4096"),
        ({"num_hidden_layers": 3}, ModelError, "no tensor .model.layers.2."),
        ({"num_hidden_layers": 1}, UnsupportedError, "tensor .model.layers.1.*no use"),
        ({"num_key_value_heads": 3}, ModelError, "num_key_value_heads .* 3, not a divisor"),
        ({"hidden_size": "64"}, ModelError, "hidden_size .* '64', not a whole number"),
        ({"intermediate_size": 64}, ModelError, r"shape \[96, 64\], but its configuration needs \[64, 64\]"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        loaded(write_safetensors(tmp_path, **options))


def test_notes_and_options_that_are_off_are_accepted(folder, tmp_path):
    notes = {"attention_dropout": 0.1, "_attn_implementation": "eager", "unsloth_fixed": True, "pretraining_tp": 2}
    unused = {"rope_interleaved": False, "sliding_window": None, "full_attn_mod": 1, "output_attentions": True}
    np.testing.assert_array_equal(logits_of(write_safetensors(tmp_path, **notes, **unused)), logits_of(folder))


@pytest.mark.parametrize("kind", ["mistral", "qwen3_moe", "gemma3_text", "phi3"])
def test_any_value_of_any_option_is_accepted_or_gives_a_clear_error(kind):
    names = [*LLAMA, *FAMILIES[kind].defaults, "rope_scaling", "rope_parameters", "layer_types", "text_config"]
    for name in [*names, "mlp_only_layers", "partial_rotary_factor", "rope_theta", "hidden_act"]:
        for value in (None, 0, -1, 0.5, float("nan"), True, "text", [], [[]], {"type": []}, {"type": "yarn"}):
            with contextlib.suppress(Error):
                assert read_spec(LLAMA | {"model_type": kind, name: value}, "config.json").layers


@pytest.mark.parametrize(
    ("architecture", "metadata", "vocabulary", "message"),
    [
        ("rwkv7", {}, {}, "architecture 'rwkv7'"),
        ("llama", {"attention.clamp_kqv": 8.0}, {}, "sets attention.clamp_kqv"),
        ("llama", {"rope.scaling.attn_factor": 2.0}, {}, "sets attention_factor"),
        ("llama", {"attention.causal": False}, {}, "not causal"),
        ("llama", {}, {"model": "t5"}, "tokenizer of the kind 't5'"),
        ("llama", {}, {"model": "gpt2", "pre": "newer"}, "pre-tokenizer is 'newer'"),
    ],
)
def test_a_gguf_file_that_cannot_be_followed_is_refused(tmp_path, architecture, metadata, vocabulary, message):
    _, usual, tensors = as_gguf()
    path = write_gguf(tmp_path / "tiny.gguf", architecture, usual | metadata, tensors, SENTENCEPIECE | vocabulary)
    with pytest.raises(UnsupportedError, match=message):
        Vocabulary(open_folder(path))


def test_damaged_gguf_headers_give_clear_errors(tmp_path):
    path = write_gguf(tmp_path / "tiny.gguf", *as_gguf(), kind="Q8_0")
    data, random = path.read_bytes(), np.random.default_rng(0)
    for length in (0, 3, 9, 200, 5000, len(data) - 100):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="not a GGUF file|damaged or incomplete"):
            open_folder(path)
    path.write_bytes(data[:8] + struct.pack("<QQ", 1 << 60, 1 << 60) + data[24:])
    with pytest.raises(ModelError, match="items do not fit"):
        open_folder(path)
    header_end = data.rindex(b".weight") + 50
    for place in [*random.integers(0, 800, 150), *random.integers(header_end - 1500, header_end, 100)]:
        path.write_bytes(data[:place] + random.bytes(1) + data[place + 1 :])
        with contextlib.suppress(Error):
            Vocabulary(open_folder(path))
            assert loaded(path).layers


def test_missing_and_damaged_files_are_named(tmp_path):
    write_gguf(tmp_path / "tiny.gguf", *as_gguf(), split_max_tensors=8)
    (tmp_path / "tiny-00002-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match="cannot read .*tiny-00002-of-00003.gguf"):
        open_folder(tmp_path)
    with pytest.raises(ModelError, match="one of 3 parts"):
        open_folder((tmp_path / "tiny-00001-of-00003.gguf").rename(tmp_path / "renamed.gguf"))

    shard = write_safetensors(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    for contents, message in ((shard.read_bytes()[:-1], "damaged or incomplete"), (b"version https://git-lfs", "LFS")):
        shard.write_bytes(contents)
        with pytest.raises(ModelError, match=f"{shard.name} is .*{message}"):
            open_folder(tmp_path)
    for index, message in (
        ({"weight_map": {"a": "../x.safetensors"}}, "not a safetensors file beside"),
        ([], "damaged"),
    ):
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
        with pytest.raises(ModelError, match=message):
            open_folder(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(ModelError, match="has no config.json"):
        open_folder(tmp_path)


def test_pickles_are_not_read(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match="pickles can run code"):
        open_folder(tmp_path)


def test_only_finite_safetensors_are_quantised(tmp_path):
    with pytest.raises(InputError, match="quantize applies to safetensors"):
        loaded(write_gguf(tmp_path / "tiny.gguf", *as_gguf()), quantize="q4_0")
    tensors = llama_tensors()
    tensors["lm_head.weight"][5, 5] = np.nan
    with pytest.raises(ModelError, match="lm_head.weight. holds an infinity or a NaN"):
        logits_of(write_safetensors(tmp_path, tensors), quantize="q4_0")


def test_a_model_that_cannot_fit_is_refused(folder):
    device = SimpleNamespace(
        allocator=SimpleNamespace(storage_capacity_bytes=100 << 10), info=SimpleNamespace(name="Tiny")
    )
    check_fits(loaded(folder, quantize="q4_0"), device)
    with pytest.raises(OutOfMemoryError, match="weights take 38.* KiB, and Tiny can use 100.0 KiB"):
        check_fits(loaded(folder), device)


@pytest.mark.slow
def test_activations_past_float16_widen_only_their_layer(device, tmp_path):
    """Gemma's residual stream is that large."""
    tensors = llama_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"] *= 30000
    engine, folder = make_engine(device, half=True), write_safetensors(tmp_path, tensors)
    assert_close(logits_of(folder, engine=engine), logits_of(folder), 2e-2)
    widened = engine.target.fallback
    assert "layer 1 MLP" in widened.stored and not widened.everything
    assert not any(name.startswith("layer 0") for name in widened.stored | widened.computed)
