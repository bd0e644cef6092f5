"""Tiny decoders with random weights as safetensors and as GGUF, and a way to run an architecture without a cache."""

import gguf
import numpy as np
from safetensors.numpy import save_file

from tests.support.graphs import reference, traced
from tests.support.language import BYTES, SPECIAL, TEMPLATE, TOKENS, WORDS, tokenizer, write_files
from vkinfer import ops
from vkinfer.generation.loading import open_folder
from vkinfer.generation.loading.decoders import load_decoder
from vkinfer.ops.attention.dot_product import merge_heads

LLAMA = {
    "model_type": "llama",
    "vocab_size": len(TOKENS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
    "eos_token_id": 1,
}
SENTENCEPIECE = {
    "model": "llama",
    "tokens": TOKENS,
    "token_type": [3] * len(SPECIAL) + [6] * len(BYTES) + [1] * len(WORDS),
    "scores": [-float(number) for number in range(len(TOKENS))],
    "bos_token_id": 0,
    "eos_token_id": 1,
}
"""The same vocabulary as `tokenizer()`, as a GGUF file holds it."""
PROMPT = np.array([0, 270, 17, 5, 288, 261, 100, 289, 33, 266, 280], np.int32)


class WholeSequence:
    """A `Batch` of all the tokens of one sequence. It asks for every token's logits."""

    def __init__(self, architecture, tokens):
        self.tokens, self.positions, self._layers = tokens, ops.positions(tokens.shape, 0), architecture.layers
        self.switches_passed = sum(tokens.size > length for length in architecture.switches)

    def attend(self, layer, query, key, value, rotation, **options):
        query, key = rotation(query), rotation(key)
        heads = (ops.unsqueeze(ops.move_axis(x, 0, 1), [0]) for x in (query, key, value))
        window = self._layers[layer].window
        attended = ops.attend(*heads, causal=True, window=(window and window - 1, None), **options)
        return ops.squeeze(merge_heads(attended), [0])

    def last_rows(self, hidden):
        return hidden


def logits_of(source, tokens=PROMPT, engine=None, quantize=None):
    """Return a model's logits [tokens, vocabulary], from the engine's device or else from the NumPy reference."""
    precision = "float16" if engine and engine.target.half else "float32"
    architecture = load_decoder(open_folder(source), precision, quantize)

    def function(tokens):
        return architecture(WholeSequence(architecture, tokens))

    tokens = np.asarray(tokens, np.int32)
    return (traced(engine, function)(tokens) if engine else reference(function, tokens))[0]


def random_tensors(shapes, seed=0):
    """Matrices keep the size of what they multiply, and vectors lie around one."""
    random = np.random.default_rng(seed)
    normal = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: x * x.shape[-1] ** -0.5 if x.ndim > 1 else 1 + x / 4 for name, x in normal.items()}


def llama_tensors(config=LLAMA):
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shared = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,), "mlp.down_proj": (hidden, inner)}
    layer |= {f"self_attn.{name}_proj": (shared if name in "kv" else hidden, hidden) for name in "qkvo"}
    layer |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    shapes = {f"model.layers.{n}.{name}": layer[name] for n in range(config["num_hidden_layers"]) for name in layer}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (config["vocab_size"], hidden))
    return random_tensors({f"{name}.weight": shape for name, shape in (shapes | {"model.norm": (hidden,)}).items()})


def write_safetensors(folder, tensors=None, shards=1, **options):
    """Write the folder of `LLAMA`, with any of its options replaced."""
    tensors = tensors or llama_tensors()
    write_files(folder, config_json=LLAMA | options, tokenizer_json=tokenizer(), chat_template_jinja=TEMPLATE)
    write_files(folder, tokenizer_config_json={"bos_token": "<s>"})
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    if shards > 1:
        write_files(folder, **{"model.safetensors.index_json": {"weight_map": places}})
    return folder


def write_gguf(path, architecture, metadata, tensors, vocabulary=SENTENCEPIECE, kind=None, **options):
    """Write tensors by their GGUF names, with the matrices as `kind`. `options` go to the library's writer."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    fields = {
        name if "." in name and name.startswith(("general", "tokenizer")) else f"{architecture}.{name}": value
        for name, value in metadata.items()
    }
    fields = {
        "tokenizer.chat_template": TEMPLATE,
        **fields,
        **{f"tokenizer.ggml.{name}": value for name, value in vocabulary.items()},
    }
    for name, value in fields.items():
        add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        add.get(type(value), writer.add_array)(name, value)
    for name, tensor in tensors.items():
        own = gguf.GGMLQuantizationType[kind if kind and tensor.ndim > 1 else "F32"]
        writer.add_tensor(name, gguf.quantize(tensor.astype(np.float32), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_gguf(config=LLAMA, tensors=None):
    """Convert a Llama as llama.cpp's converter does, and return its architecture, metadata and tensors."""
    names, converted = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"]), {}
    width = config["hidden_size"] // config["num_attention_heads"]
    for name, x in (tensors or llama_tensors(config)).items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            x = x.reshape(-1, 2, width // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
        converted[names.get_name(name, try_suffixes=[".weight"])] = x
    metadata = {
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "block_count": config["num_hidden_layers"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(config.get("rope_theta", 1e4)),
    }
    return "llama", metadata, converted
