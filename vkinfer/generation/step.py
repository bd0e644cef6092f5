"""One decoder step as a traceable function: from new tokens and the KV caches to the next token and longer caches."""

import re
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from vkinfer import ops
from vkinfer.core.dtypes import BOOL, INT32, Array, DType
from vkinfer.core.elementwise import Map
from vkinfer.core.errors import UnsupportedError
from vkinfer.generation.sampling import Method, greedy, sample
from vkinfer.onnx.interpreting.interpreter import interpret, tensors_in
from vkinfer.onnx.ir.graph import Graph
from vkinfer.ops import Value
from vkinfer.ops.linalg import MatMul

_DERIVED = ("attention_mask", "position_ids", "cache_position", "token_type_ids", "use_cache_branch")
_KEEP_ONE = "num_logits_to_keep"
_ADVICE = "Export it with Optimum's task text-generation-with-past, or with onnxruntime-genai's model builder."


class DecoderStep:
    """Wraps a decoder's graph, whose inputs and outputs have the names that Optimum and onnxruntime-genai use.

    `heads` and `width` give those sizes of the KV caches if the graph does not.
    """

    def __init__(self, graph: Graph, heads: int | None = None, width: int | None = None) -> None:
        self._graph = graph
        self._inputs = [name for name in graph.inputs if name not in graph.constants]
        presents = {name: re.sub("^past(_key_values)?", "present", name) for name in self._inputs}
        self._pasts = [name for name, present in presents.items() if present != name and present in graph.outputs]
        self._outputs = ["logits", *map(presents.__getitem__, self._pasts)]
        unknown = [name for name in self._inputs if name not in ("input_ids", _KEEP_ONE, *_DERIVED, *self._pasts)]
        if unknown or "input_ids" not in self._inputs or "logits" not in graph.outputs:
            fault = f'takes "{unknown[0]}"' if unknown else 'does not turn "input_ids" into "logits"'
            raise UnsupportedError(f"the model {fault}, and text is generated only by decoders of tokens. {_ADVICE}")
        if not self._pasts:
            raise UnsupportedError(f"the model has no cache of keys and values. {_ADVICE}")
        self.token_dtype = self._dtype("input_ids")
        self.empty_caches = [self._empty(name, heads, width) for name in self._pasts]

    def __call__(self, inputs: list[Value], method: Method | None) -> tuple[list[Value], None]:
        """Trace one step, and return the next token, its logits and the new KV caches.

        `inputs` are the tokens with the shape [1, count], the KV caches and, if there is a `method`, the `numbers` for
        `sample`.
        """
        tokens, caches = inputs[0], inputs[1 : 1 + len(self._pasts)]
        given = dict(zip(self._pasts, caches, strict=True)) | self._derived(tokens, caches[0].shape[2])
        all_logits, *presents = tensors_in(interpret(self._graph, given, self._outputs))
        logits = ops.reshape(last_row(all_logits), (-1,))
        token = greedy(logits) if method is None else sample(logits, method, inputs[-1])
        return [ops.reshape(ops.cast(token, tokens.dtype), (1, 1)), logits, *presents], None

    def _derived(self, tokens: Value, past: int) -> dict[str, Value]:
        """Return the graph's inputs other than the KV caches. They follow from the tokens and the `past` length."""
        count = tokens.shape[1]
        positions = ops.slice_axis(ops.positions((past + count,), 0), 0, past, None)
        values = {
            "input_ids": tokens,
            "attention_mask": ops.full((1, past + count), 1, self._dtype("attention_mask")),
            "position_ids": ops.unsqueeze(positions, [0]),
            "cache_position": positions,
            "token_type_ids": ops.full(tokens.shape, 0, INT32),
            "use_cache_branch": ops.constant([past > 0], BOOL),
            _KEEP_ONE: ops.constant(1, INT32),
        }
        return {name: ops.cast(value, self._dtype(name)) for name, value in values.items() if name in self._inputs}

    def _dtype(self, name: str) -> DType:
        declared = self._graph.types.get(name)
        return INT32 if declared is None or declared.dtype is None else declared.dtype

    def _empty(self, name: str, heads: int | None, width: int | None) -> Array:
        shape: Sequence[int | str | None] = self._graph.types[name].shape or ()
        if len(shape) != 4 or isinstance(shape[2], int):
            raise UnsupportedError(
                f'the cache "{name}" has shape {list(shape)}, not [batch, heads, any number of tokens, width]'
            )
        heads, width = (
            size if isinstance(size, int) else configured
            for size, configured in zip(shape[1::2], (heads, width), strict=True)
        )
        if heads is None or width is None:
            raise UnsupportedError(
                f'neither the model nor its configuration gives the sizes of "{name}": {list(shape)}'
            )
        return np.empty((1, heads, 0, width), self._dtype(name))


def with_growing_caches(model: ModelProto) -> ModelProto:
    """Make sliding-window layers keep all tokens in their KV cache. Results are the same, and no entry has to move."""
    for node in model.graph.node:
        for attribute in node.attribute if node.op_type == "GroupQueryAttention" else ():
            if attribute.name == "sliding_window_cache":
                attribute.i = 0
    return model


def last_row(x: Value, depth: int = 8) -> Value:
    """Return `x[..., -1:, :]`, without computing the other rows of the matmul that produces `x`."""
    if x.rank < 2 or x.shape[-2] == 1:
        return x
    if depth and isinstance(x.op, Map | MatMul) and not x.is_constant:
        by_rows = len(x.inputs) if isinstance(x.op, Map) else 1
        # Stop at a matmul: its input is computed for all rows anyway, and fuses better that way.
        left = depth - 1 if isinstance(x.op, Map) else 0
        operands = (*[last_row(operand, left) for operand in x.inputs[:by_rows]], *x.inputs[by_rows:])
        row = Value(x.dtype, (*x.shape[:-2], 1, x.shape[-1]), x.op, operands)
        row.origin = x.origin
        return row
    return ops.slice_axis(x, -2, -1, None)
