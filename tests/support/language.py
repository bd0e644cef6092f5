"""Folders of tiny language models with random weights."""

import json

import numpy as np
from onnx import TensorProto, helper

from benchmarks.language.architectures import ARCHITECTURES
from benchmarks.language.graphs import write_model
from tests.support.graphs import normal
from tests.support.models import make_graph, make_model

LLAMA = ARCHITECTURES["toy-llama"]
SPECIAL = ["<s>", "</s>", "<|user|>", "<|assistant|>"]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
WORDS = ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "▁b", "ab"]
TOKENS = SPECIAL + BYTES + WORDS
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def tokenizer():
    """Like Llama 2's: it marks spaces, drops the first of them, and spells unknown characters in bytes."""
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": number, "content": token, **flags} for number, token in enumerate(SPECIAL)],
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {
            "type": "BPE",
            "byte_fallback": True,
            "vocab": {token: number for number, token in enumerate(TOKENS)},
            "merges": ["▁ a", "▁ b", "a b"],
        },
    }


def write_files(folder, **files):
    """Write `name_json=object` as name.json, and `name_jinja=text` as name.jinja."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (folder / ".".join(name.rsplit("_", 1))).write_text(text, encoding="utf-8")
    return folder


def write_llama(folder):
    """In onnxruntime-genai's style, as float16.onnx, int4.onnx and captured.onnx."""
    write_model(LLAMA, folder)
    return write_files(folder, tokenizer_json=tokenizer())


def merged_decoder(embeddings=None, width=8):
    """One layer of attention in Optimum's style: an If chooses between graphs with and without a past."""
    node = helper.make_node

    def branch(has_past):
        names = [f"{name}{has_past}" for name in ("keys", "values")]
        caches = [
            node("Concat", [f"past_key_values.0.{part}"] * has_past + [new], [name], axis=2)
            for part, new, name in zip(("key", "value"), "kv", names, strict=True)
        ]
        return make_graph(caches, outputs=names)

    nodes = [
        node("Gather", ["embeddings", "input_ids"], ["words"]),
        node("Gather", ["places", "position_ids"], ["where"]),
        node("Add", ["words", "where"], ["x"]),
        node("Unsqueeze", ["x", "one"], ["q"]),
        node("MatMul", ["q", "to_keys"], ["k"]),
        node("MatMul", ["q", "to_values"], ["v"]),
        node(
            "If",
            ["use_cache_branch"],
            ["present.0.key", "present.0.value"],
            then_branch=branch(1),
            else_branch=branch(0),
        ),
        node("Transpose", ["present.0.key"], ["turned"], perm=[0, 1, 3, 2]),
        node("MatMul", ["q", "turned"], ["scores"]),
        node("Cast", ["attention_mask"], ["seen"], to=TensorProto.BOOL),
        node("Where", ["seen", "scores", "hidden"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "present.0.value"], ["attended"]),
        node("Squeeze", ["attended", "one"], ["change"]),
        node("Add", ["x", "change"], ["y"]),
        node("MatMul", ["y", "head"], ["unbiased"]),
        node("Add", ["unbiased", "bias"], ["logits"]),
    ]
    declare = helper.make_tensor_value_info
    inputs = [declare(name, TensorProto.INT64, [1, None]) for name in ("input_ids", "attention_mask", "position_ids")]
    inputs += [
        declare(f"past_key_values.0.{part}", TensorProto.FLOAT, [1, 1, "past", width]) for part in ("key", "value")
    ]
    inputs.append(declare("use_cache_branch", TensorProto.BOOL, [1]))
    shapes = {"embeddings": (len(TOKENS), width), "places": (64, width), "head": (width, len(TOKENS))}
    shapes |= {"to_keys": (width, width), "to_values": (width, width), "bias": (len(TOKENS),)}
    constants = {name: normal(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}
    constants |= {"one": [1], "hidden": np.finfo(np.float32).min}
    if embeddings is not None:
        constants["embeddings"] = np.full_like(constants["embeddings"], embeddings)
    return make_model(nodes, inputs, ["logits", "present.0.key", "present.0.value"], constants)


def write_merged(folder, model=None, **files):
    """As the hub lays a model out, with a context of 64 tokens."""
    write_files(folder, **{"tokenizer_json": tokenizer(), "config_json": {"n_positions": 64}, **files})
    (folder / "onnx").mkdir(exist_ok=True)
    (folder / "onnx" / "decoder_model_merged.onnx").write_bytes((model or merged_decoder()).SerializeToString())
    return folder
