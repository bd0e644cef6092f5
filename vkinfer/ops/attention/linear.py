"""Linear attention, which keeps a state matrix of fixed size for each head instead of a KV cache."""

from typing import NamedTuple

from vkinfer import ops
from vkinfer.ops import Value


class Recurrence(NamedTuple):
    """The results of `linear_recurrence`."""

    output: Value
    """[batch, query heads, tokens, value width], not scaled."""
    state: Value
    """The state after the last token."""
    states: Value
    """The state after each token, [batch, tokens, heads, key width, value width]. It is empty without `keep_states`."""


def _update_state(state: Value, key: Value, value: Value, gate: Value | None, beta: Value | None) -> Value:
    """Add one token to the state. The token's operands are rows of shape [batch, heads, 1, width]."""
    if gate is not None:
        state = state * ops.move_axis(gate, 3, 2)
    if beta is not None:
        value = (value - ops.matmul(key, state)) * beta
    return state + ops.move_axis(key, 3, 2) * value


def linear_recurrence(
    query: Value,
    key: Value,
    value: Value,
    state: Value,
    gates: Value | None = None,
    betas: Value | None = None,
    *,
    keep_states: bool = False,
) -> Recurrence:
    """Run linear attention over [batch, heads, tokens, width], from a `state` [batch, heads, key width, value width].

    Each token adds the outer product of its key and its value to the state, and its output is its query times that
    state. Adjacent query heads may share a state. `gates`, which broadcast against the keys, first decay the state's
    rows. `betas`, of width one, select the delta rule: the value is replaced by its difference from what the state
    returns for the key, times beta. The loop over tokens is unrolled, so the graph grows with their number.
    """
    batch, query_heads, tokens, key_width = query.shape
    _, heads, _, value_width = value.shape
    group_size = query_heads // heads
    outputs = [ops.full((batch, query_heads, 0, value_width), 0, state.dtype)]
    states = [ops.full((batch, 0, heads, key_width, value_width), 0, state.dtype)]
    for token in range(tokens):
        q, k, v = (ops.slice_axis(part, 2, token, token + 1) for part in (query, key, value))
        gate, beta = (None if part is None else ops.slice_axis(part, 2, token, token + 1) for part in (gates, betas))
        state = _update_state(state, k, v, gate, beta)
        output = ops.matmul(ops.reshape(q, (batch, heads, group_size, key_width)), state)
        outputs.append(ops.reshape(output, (batch, query_heads, 1, value_width)))
        if keep_states:
            states.append(ops.unsqueeze(state, [1]))
    return Recurrence(ops.concat(outputs, 2), state, ops.concat(states, 1))
