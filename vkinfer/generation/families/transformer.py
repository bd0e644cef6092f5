"""The decoder that all families share: RMS norms, attention with RoPE, and a gated MLP or a mixture of experts."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from vkinfer import ops
from vkinfer.core.tracing import ORIGIN
from vkinfer.generation.architecture import AttentionLayer, Batch
from vkinfer.generation.families.spec import Routing, Spec
from vkinfer.generation.families.weights import Weights
from vkinfer.ops import Value
from vkinfer.ops.attention.rotary import Rotation
from vkinfer.ops.experts import Project, mix_experts


@contextmanager
def named(name: str) -> Iterator[None]:
    """Name what is traced in the block. Profiles show the name, and a float16 overflow widens all that has it."""
    token = ORIGIN.set(name)
    try:
        yield
    finally:
        ORIGIN.reset(token)


class _Norm:
    def __init__(self, spec: Spec, weights: Weights, role: str, layer: int | None, width: int) -> None:
        self._epsilon, self._weights = spec.epsilon, weights.norm(role, layer, width)

    def __call__(self, x: Value) -> Value:
        return ops.normalize(x, -1, self._epsilon, center=False) * self._weights


class _Attention:
    def __init__(self, spec: Spec, weights: Weights, layer: int) -> None:
        self._spec, self._layer = spec, layer
        self.is_last = layer == len(spec.layers) - 1
        """After the last layer's attention, only the rows that give logits are computed."""
        sizes = [heads * spec.head_width for heads in (spec.heads, spec.cache_heads, spec.cache_heads)]
        self._inputs = weights.attention_inputs(layer, sizes, spec.hidden)
        roles = ("attn_q_norm", "attn_k_norm") if spec.family.norms_heads else ()
        self._norms = [_Norm(spec, weights, role, layer, spec.head_width) for role in roles]
        self._output = weights.linear("attn_output", layer, spec.hidden, sizes[0])

    def __call__(self, x: Value, batch: Batch, tables: tuple[Value, Value]) -> Value:
        spec, width = self._spec, self._spec.head_width
        query, key, value = (ops.reshape(y, (x.shape[0], y.shape[1] // width, width)) for y in self._inputs(x))
        if self._norms:
            query, key = self._norms[0](query), self._norms[1](key)
        rotation = Rotation(*tables, spec.interleaved)
        attended = batch.attend(self._layer, query, key, value, scale=spec.attention_scale, rotation=rotation)
        return self._output(batch.last_rows(attended) if self.is_last else attended)


class _Mlp:
    def __init__(self, spec: Spec, weights: Weights, layer: int) -> None:
        self._activation, inner = spec.activation, spec.layers[layer].inner
        if weights.has("ffn_gate", layer):
            self._gate, self._up = (weights.linear(role, layer, inner, spec.hidden) for role in ("ffn_gate", "ffn_up"))
        else:
            self._gate, self._up = weights.parts("ffn_up", layer, [inner, inner], spec.hidden)
        self._down = weights.linear("ffn_down", layer, spec.hidden, inner)

    def __call__(self, x: Value) -> Value:
        return self._down(self._activation(self._gate(x)) * self._up(x))


class _Mixture:
    def __init__(self, spec: Spec, weights: Weights, layer: int, routing: Routing) -> None:
        self._activation, self._routing = spec.activation, routing
        count, inner = routing.experts, spec.layers[layer].inner
        self._router = weights.router(layer, count, spec.hidden)
        self._gate = weights.experts("ffn_gate_exps", layer, count, inner, spec.hidden)
        self._up = weights.experts("ffn_up_exps", layer, count, inner, spec.hidden)
        self._down = weights.experts("ffn_down_exps", layer, count, spec.hidden, inner)

    def __call__(self, x: Value) -> Value:
        logits, routing = self._router(x), self._routing
        choices = ops.argsort(logits, descending=True, count=routing.chosen)
        if routing.normalised:
            shares = ops.softmax(ops.take_along_axis(logits, choices, 1))
        else:
            shares = ops.take_along_axis(ops.softmax(logits), choices, 1)
        return mix_experts(x, choices, shares, routing.experts, self._network)

    def _network(self, rows: Value, project: Project) -> Value:
        return project(self._activation(project(rows, self._gate)) * project(rows, self._up), self._down)


class _Layer:
    def __init__(self, spec: Spec, weights: Weights, layer: int) -> None:
        self._name, routing = f"layer {layer}", spec.layers[layer].routing
        self._before = [_Norm(spec, weights, role, layer, spec.hidden) for role in ("attn_norm", "ffn_norm")]
        roles = ("post_attention_norm", "post_ffw_norm") if spec.family.norms_results else ()
        self._after = [_Norm(spec, weights, role, layer, spec.hidden) for role in roles]
        self._attention = _Attention(spec, weights, layer)
        self._mlp = _Mixture(spec, weights, layer, routing) if routing else _Mlp(spec, weights, layer)

    def __call__(self, x: Value, batch: Batch, tables: tuple[Value, Value]) -> Value:
        with named(f"{self._name} attention"):
            change = self._attention(self._before[0](x), batch, tables)
        with named(f"{self._name} attention residual"):
            x = batch.last_rows(x) if self._attention.is_last else x
            x = x + (self._after[0](change) if self._after else change)
        with named(f"{self._name} MLP"):
            change = self._mlp(self._before[1](x))
        with named(f"{self._name} MLP residual"):
            return x + (self._after[1](change) if self._after else change)


class Transformer:
    """An `Architecture` in float32. `nbytes` is the memory that its weights take on the device."""

    def __init__(self, spec: Spec, weights: Weights) -> None:
        self._spec = spec
        self._embeddings = weights.table("token_embd", spec.vocabulary_size, spec.hidden)
        self._layers = [_Layer(spec, weights, layer) for layer in range(len(spec.layers))]
        self._norm = _Norm(spec, weights, "output_norm", None, spec.hidden)
        self._head = self._embeddings if spec.tied else weights.table("output", spec.vocabulary_size, spec.hidden)
        weights.refuse_unused()
        self.nbytes = weights.nbytes
        self.layers = [AttentionLayer(spec.cache_heads, spec.head_width, layer.window) for layer in spec.layers]
        self.switches = {layer.rope.switch for layer in spec.layers if layer.rope.switch}

    def __call__(self, batch: Batch, /) -> Value:
        spec = self._spec
        with named("rotary angles"):
            ropes = dict.fromkeys(layer.rope for layer in spec.layers)
            tables = {rope: rope.tables(batch.positions, batch.switches_passed > 0) for rope in ropes}
        with named("embeddings"):
            x = self._embeddings.matrix.rows(batch.tokens)
            x = x * math.sqrt(spec.hidden) if spec.family.scales_embeddings else x
        for layer, own in zip(self._layers, spec.layers, strict=True):
            x = layer(x, batch, tables[own.rope])
        with named("logits"):
            logits = self._head(self._norm(x))
            return ops.tanh(logits / spec.logit_cap) * spec.logit_cap if spec.logit_cap else logits
