"""Keeps a network's state on the device, and replays steps on it.

Steps come in rounds. Before one, the host uploads a table of its batches; after it, it reads the sums of the
metrics. In between it only submits.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from vkinfer.core.dtypes import FLOAT32, INT32, Array
from vkinfer.gpu import Device
from vkinfer.nn import graphs
from vkinfer.nn.checkpoint import Checkpoint
from vkinfer.nn.data import Form
from vkinfer.nn.feed import Feed
from vkinfer.nn.optimizers import Optimizer
from vkinfer.runtime import DeviceArray, Engine, TracedFunction
from vkinfer.runtime.memory.device_array import AnyArray


class Trainer:
    """A checkpoint that lives on a device."""

    def __init__(self, device: Device, start: Checkpoint) -> None:
        self.device = device
        self.network = network = start.network
        self.loss, self.optimizer, self.position = start.loss, start.optimizer, start.position
        self.forms = network.input, start.loss._target(network.output_shape)
        engine = Engine(device)
        self.set_weights(start.weights)
        self._moments = {name: self._upload(network.parameters.pack(a, FLOAT32)) for name, a in start.moments.items()}
        # Drafts would round differently from the plans that replace them, at a step that depends on timing.
        self._train = TracedFunction(
            engine, lambda values, step: (graphs.train(network, values, step), None), provisional_plans=False
        )
        self._predict = TracedFunction(
            engine, lambda values, _: ([graphs.outputs(network, values)], None), provisional_plans=False
        )
        self._evaluate = TracedFunction(
            engine, lambda values, loss: (graphs.evaluate(network, values, loss), None), provisional_plans=False
        )
        self._write = TracedFunction(engine, lambda values, _: (values, None))

    def weights(self) -> dict[str, Array]:
        """Read the parameters and the statistics."""
        network = self.network
        return network.parameters.unpack(self._parameters.numpy()) | network.statistics.unpack(self._statistics.numpy())

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        """Replace all parameters and statistics."""
        vectors = (
            self.network.parameters.pack(weights, self.network.dtype),
            self.network.statistics.pack(weights, FLOAT32),
        )
        self._parameters, self._statistics = map(self._upload, vectors)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Keep the moments if the new optimiser has the same ones."""
        if optimizer._moments != self.optimizer._moments:
            zeros = np.zeros(self.network.parameters.size, FLOAT32)
            self._moments = {name: self._upload(zeros) for name in optimizer._moments}
            self.position = replace(self.position, updates=0)
        self.optimizer = optimizer

    def checkpoint(self) -> Checkpoint:
        """Read everything back."""
        moments = {name: self.network.parameters.unpack(vector.numpy()) for name, vector in self._moments.items()}
        return Checkpoint(self.network, self.loss, self.optimizer, self.position, self.weights(), moments)

    def predict(self, x: Array) -> Array:
        """Return the outputs for one batch."""
        result: Array = self._predict([self._parameters, self._statistics, self.forms[0].converted(x)])[0][0]
        return result

    def evaluate(self, x: Array, y: Array) -> Array:
        """Return the sums of the metrics over one batch."""
        operands: list[AnyArray] = [self._parameters, self._statistics, *map(Form.converted, self.forms, (x, y))]
        return np.array(self._evaluate(operands, self.loss)[0], np.float64)

    def run_round(self, feed: Feed, rows: Array, submitted: Callable[[], None]) -> Array:
        """Train on the examples that `rows` numbers, and return the sums of the metrics.

        `submitted` is called after each step. However the round ends, `position` agrees with the weights.
        """
        batch_size, position = feed.batch_size, self.position
        numbers = np.arange(1, feed.round_steps + 1, dtype=np.float64) + position.updates
        factors = np.stack(self.optimizer._factors(numbers), 1).astype(FLOAT32)
        pools, order = feed.load(rows)
        tables = [
            order,
            position.keys(feed.round_steps),
            factors,
            np.zeros((), INT32),
            np.zeros(len(self.loss._metrics), FLOAT32),
        ]
        feed.tables = feed.tables or [DeviceArray.empty(self.device, table.dtype, table.shape) for table in tables]
        self._write(tables, into=feed.tables)
        *_, cursor, sums = feed.tables
        state = [self._parameters, self._statistics, *self._moments.values()]
        operands, changed = [*pools, *feed.tables, *state], [cursor, sums, *state]
        # The learning rate is among the factors, so a new one needs no new plan.
        whole = graphs.TrainStep(self.loss, replace(self.optimizer, learning_rate=0), batch_size)
        try:
            for left in range(len(rows), 0, -batch_size):
                self._train(operands, whole if left >= batch_size else whole._replace(batch_size=left), into=changed)
                submitted()
        finally:
            self.position = position.after(int(cursor.numpy()), batch_size)
        return sums.numpy().astype(np.float64)

    def _upload(self, array: Array) -> DeviceArray:
        return DeviceArray.upload(self.device, array)
