"""The graphs that a model runs. They are pure functions of values."""

from collections.abc import Sequence
from typing import NamedTuple

from vkinfer import ops
from vkinfer.autodiff import gradients
from vkinfer.core.dtypes import BFLOAT16, FLOAT32, UINT32
from vkinfer.core.graph import Value
from vkinfer.nn.losses import Loss
from vkinfer.nn.network import Network
from vkinfer.nn.optimizers import Optimizer
from vkinfer.nn.scope import Scope


class TrainStep(NamedTuple):
    """What a training step's plan depends on, besides its operands' shapes."""

    loss: Loss
    optimizer: Optimizer
    batch_size: int


def outputs(network: Network, values: Sequence[Value]) -> Value:
    """From the parameters, the statistics and a batch to its outputs, as outside training."""
    parameters, statistics, x = values
    runs = network.parameters.runs(parameters) | network.statistics.runs(statistics)
    return network.forward(x, Scope(network.dtype, runs))


def _totals(loss: Loss, results: Value, targets: Value) -> list[Value]:
    """Return the sum over a batch's samples of each metric."""
    return [ops.reduce("add", terms) * (terms.shape[0] / terms.size) for terms in loss._measure(results, targets)]


def evaluate(network: Network, values: Sequence[Value], loss: Loss) -> list[Value]:
    """From the operands of `outputs` and the targets to the metrics' sums."""
    return _totals(loss, outputs(network, values[:-1]), values[-1])


def train(network: Network, values: Sequence[Value], step: TrainStep) -> list[Value]:
    """Take one step. The first five operands are read, and the rest are replaced by the results, in order.

    `cursor` counts the steps of a round. It picks the row of `order` that numbers the batch's samples among `x` and
    `y`, and the rows of `keys` and `factors`. So the host has nothing to say between steps.
    """
    x, y, order, keys, factors, cursor, sums, parameters, statistics, *moments = values
    rows = ops.slice_axis(ops.take(order, cursor), 0, 0, step.batch_size)
    runs, old_statistics = network.parameters.runs(parameters), network.statistics.runs(statistics)
    scope = Scope(network.dtype, runs | old_statistics, ops.take(keys, cursor))
    results, targets = network.forward(ops.take(x, rows), scope), ops.take(y, rows)
    gradient = ops.concat(gradients(results, list(runs.values()), step.loss._gradient(results, targets)), 0)

    now = ops.take(factors, cursor)
    scalars = [ops.index_axis(now, 0, index) for index in range(now.size)]
    weights, *moments = step.optimizer._update(
        ops.cast(parameters, FLOAT32), ops.cast(gradient, FLOAT32), moments, scalars
    )
    if network.dtype == BFLOAT16:
        weights = rounded_at_random(weights, scope.random_bits(weights))
    if scope.updates:
        statistics = ops.concat(list((old_statistics | scope.updates).values()), 0)
    added = [ops.index_axis(sums, 0, i) + total for i, total in enumerate(_totals(step.loss, results, targets))]
    return [cursor + 1, ops.stack(added), weights, statistics, *moments]


def rounded_at_random(x: Value, bits: Value) -> Value:
    """Round float32 to either bfloat16 neighbour, with odds that keep the mean.

    Rounding to the nearest would drop every update below 1/512 of its weight.
    """
    finite = abs(x) < float("inf")
    rounded = (ops.bitcast(x, UINT32) + (bits & 0xFFFF)) & 0xFFFF0000
    return ops.cast(ops.where(finite, ops.bitcast(rounded, FLOAT32), x), BFLOAT16)
