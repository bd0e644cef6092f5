"""Writes a decoder's ONNX files with the operators and names that onnxruntime-genai's builder uses."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.language.architectures import BLOCK, EPSILON, WEIGHTS, Architecture, write_weights

Variant = Literal["float16", "int4", "captured"]
"""The last is float16 for WebGPU's graph capture: its lengths are worked out on the device, from a padded mask."""
_MICROSOFT = "com.microsoft"


def write_model(model: Architecture, folder: Path) -> None:
    """Write each variant, and the weights that they share unless those are there."""
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / WEIGHTS).is_file():
        write_weights(model, folder)
    for variant in ("float16", "int4", "captured"):
        onnx.save(_Writer(model, variant).write(), folder / f"{variant}.onnx")


class _Writer:
    def __init__(self, model: Architecture, variant: Variant) -> None:
        self._model, self._variant = model, variant
        self._is_llama = model.family == "llama"
        self._stored = model.stored()
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, TensorProto] = {}

    def write(self) -> onnx.ModelProto:
        model, lengths = self._model, self._lengths()
        x, change = self._embeddings(), None
        for layer in range(model.layers):
            normed, x = self._norm(2 * layer, x, change)
            normed, x = self._norm(2 * layer + 1, x, self._attention(layer, normed, lengths))
            change = self._feed_forward(layer, normed)
        normed, _ = self._norm(2 * model.layers, x, change)
        last = self._node("Unsqueeze", self._node("Gather", normed, self._number(-1), axis=1), self._number([1]))
        self._node("Cast", self._product("head", last), outputs=["logits"], to=TensorProto.FLOAT)

        declare, caches = helper.make_tensor_value_info, cache_names(model)
        tokens = ["input_ids"] if self._is_llama else ["input_ids", "position_ids"]
        inputs = [declare(name, TensorProto.INT64, ["batch", "tokens"]) for name in tokens]
        inputs.append(declare("attention_mask", TensorProto.INT64, ["batch", "total"]))
        outputs = [declare("logits", TensorProto.FLOAT, ["batch", 1, model.vocabulary])]
        for past, present in caches.items():
            inputs.append(declare(past, TensorProto.FLOAT16, ["batch", model.key_heads, "past", model.width]))
            outputs.append(declare(present, TensorProto.FLOAT16, ["batch", model.key_heads, "total", model.width]))
        graph = helper.make_graph(self._nodes, model.title, inputs, outputs, list(self._constants.values()))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _lengths(self) -> list[str]:
        node, number = self._node, self._number
        if self._variant == "captured":
            sums = node("ReduceSum", node("Cast", "attention_mask", to=TensorProto.INT32), number([1]), keepdims=0)
            return [node("Sub", sums, number([1], "int32")), node("ReduceMax", sums, keepdims=0)]
        last = node("Sub", node("ReduceSum", "attention_mask", number([1]), keepdims=0), number([1]))
        total = node("Gather", node("Shape", "attention_mask"), number(1))
        return [node("Cast", length, to=TensorProto.INT32) for length in (last, total)]

    def _embeddings(self) -> str:
        node, weight = self._node, self._weight
        if self._variant == "int4":
            table = node("Reshape", weight("head.quantized"), self._number([self._model.vocabulary, -1]))
            layout: dict[str, Any] = {"bits": 4, "block_size": BLOCK, "gather_axis": 0, "quantize_axis": 1}
            x = node("GatherBlockQuantized", table, "input_ids", weight("head.scales"), domain=_MICROSOFT, **layout)
        else:
            x = node("Gather", node("Transpose", weight("head"), perm=[1, 0]), "input_ids")
        return x if self._is_llama else node("Add", x, node("Gather", weight("positions"), "position_ids"))

    def _norm(self, number: int, x: str, change: str | None) -> tuple[str, str]:
        """Return the normalised sum of the residual stream and a change to it, and that sum."""
        parts = [self._weight(f"norm{number}.{part}") for part in ("gain", "bias")[: 2 - self._is_llama]]
        kind = "SimplifiedLayerNormalization" if self._is_llama else "LayerNormalization"
        if change is None:
            return self._node(kind, x, *parts, epsilon=EPSILON, axis=-1), x
        outputs = [f"normed{number}", "", "", f"sum{number}"]
        self._node(f"Skip{kind}", x, change, *parts, outputs=outputs, domain=_MICROSOFT, epsilon=EPSILON)
        return outputs[0], outputs[3]

    def _attention(self, layer: int, x: str, lengths: list[str]) -> str:
        pasts, presents = zip(*list(cache_names(self._model).items())[2 * layer : 2 * layer + 2], strict=True)
        angles = [self._weight(name) for name in ("cos", "sin") if self._is_llama]
        attended = self._node(
            "GroupQueryAttention",
            *(self._product(f"{layer}.qkv", x), "", "", *pasts, *lengths, *angles),
            outputs=[f"attended{layer}", *presents],
            domain=_MICROSOFT,
            num_heads=self._model.heads,
            kv_num_heads=self._model.key_heads,
            do_rotary=int(self._is_llama),
        )
        return self._product(f"{layer}.out", attended)

    def _feed_forward(self, layer: int, x: str) -> str:
        node, up = self._node, self._product(f"{layer}.up", x)
        if not self._is_llama:
            return self._product(f"{layer}.down", node("FastGelu", up, domain=_MICROSOFT))
        gate = self._product(f"{layer}.gate", x)
        return self._product(f"{layer}.down", node("Mul", node("Mul", gate, node("Sigmoid", gate)), up))

    def _product(self, name: str, x: str) -> str:
        if self._variant == "int4":
            inputs, outputs = self._stored[name].shape
            quantized, scales = self._weight(f"{name}.quantized"), self._weight(f"{name}.scales")
            y = self._node(
                "MatMulNBits", x, quantized, scales, domain=_MICROSOFT, K=inputs, N=outputs, bits=4, block_size=BLOCK
            )
        else:
            y = self._node("MatMul", x, self._weight(name))
        return self._node("Add", y, self._weight(f"{name}.bias")) if f"{name}.bias" in self._stored else y

    def _node(self, kind: str, *inputs: str, outputs: list[str] | None = None, **attributes: Any) -> str:
        name = f"{kind}{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, inputs, outputs or [name], name, **attributes))
        return outputs[0] if outputs else name

    def _number(self, contents: int | list[int], dtype: str = "int64") -> str:
        name = f"{dtype} {contents}"
        self._constants[name] = numpy_helper.from_array(np.array(contents, dtype), name)
        return name

    def _weight(self, name: str) -> str:
        stored = self._stored[name]
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(stored.dtype))
        tensor = TensorProto(name=name, dims=stored.shape, data_type=kind, data_location=TensorProto.EXTERNAL)
        for key, value in {"location": WEIGHTS, "offset": stored.offset, "length": stored.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        self._constants[name] = tensor
        return name


def cache_names(model: Architecture) -> dict[str, str]:
    """The output that follows from each input that is a cache."""
    parts = [f"{layer}.{part}" for layer in range(model.layers) for part in ("key", "value")]
    return {f"past_key_values.{part}": f"present.{part}" for part in parts}
