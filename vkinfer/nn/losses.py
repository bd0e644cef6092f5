"""The losses. Each defines its own gradient, which takes fewer kernels than the one that autodiff would derive."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape
from vkinfer.nn.data import SampleSpec

MAX_CLASSES = 1 << 24
"""Labels are uploaded as float32, so that comparing them fuses into the softmax. float32 is exact up to 2^24."""


class Loss:
    """The base of the losses of this module."""

    _metrics: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _target(self, output: Shape) -> SampleSpec:
        """Return the specification of one target, given the shape of one output."""

    @abstractmethod
    def _measure(self, outputs: Value, targets: Value) -> list[Value]:
        """Return one tensor for each of `_metrics`. The metric is the mean of that tensor."""

    @abstractmethod
    def _gradient(self, outputs: Value, targets: Value) -> Value:
        """Return the gradient of the mean loss."""


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """Softmax cross-entropy of logits along the last axis, against integer labels."""

    _metrics = ("loss", "accuracy")

    def _target(self, output: Shape) -> SampleSpec:
        if output[-1] > MAX_CLASSES:
            raise UnsupportedError(f"{output[-1]:,} classes are past the limit of 2^24")
        return SampleSpec(output[:-1], FLOAT32, output[-1])

    def _measure(self, outputs: Value, targets: Value) -> list[Value]:
        classes = ops.positions(outputs.shape, -1, FLOAT32)
        shifted = outputs - ops.reduce("maximum", outputs, [-1], keepdims=True)
        own = ops.reduce("add", ops.where(ops.equal(classes, ops.unsqueeze(targets, [-1])), shifted, 0), [-1])
        guess = ops.reduce("minimum", ops.where(ops.equal(shifted, 0), classes, MAX_CLASSES), [-1])
        return [ops.log(ops.reduce("add", ops.exp(shifted), [-1])) - own, ops.cast(ops.equal(guess, targets), FLOAT32)]

    def _gradient(self, outputs: Value, targets: Value) -> Value:
        right = ops.equal(ops.positions(outputs.shape, -1, FLOAT32), ops.unsqueeze(targets, [-1]))
        return (ops.softmax(outputs) - ops.cast(right, FLOAT32)) * (1 / targets.size)


@dataclass(frozen=True)
class MSE(Loss):
    """The mean squared error, against targets of the outputs' shape."""

    _metrics = ("loss",)

    def _target(self, output: Shape) -> SampleSpec:
        return SampleSpec(output, FLOAT32)

    def _measure(self, outputs: Value, targets: Value) -> list[Value]:
        return [ops.power(outputs - targets, 2)]

    def _gradient(self, outputs: Value, targets: Value) -> Value:
        return (outputs - targets) * (2 / outputs.size)
