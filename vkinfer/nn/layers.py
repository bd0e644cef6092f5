"""The layers. A layer holds only its settings: a `Model` infers the sizes of its inputs, and owns its weights.

Formulas, defaults and initial values are those of PyTorch's layers.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from vkinfer import ops
from vkinfer.core.arguments import check_integer
from vkinfer.core.dtypes import FLOAT32, Array
from vkinfer.core.errors import InputError, ShapeError
from vkinfer.core.graph import Value
from vkinfer.core.shapes import Shape
from vkinfer.nn.scope import Scope
from vkinfer.nn.settings import Check, Settings, flag, fraction, margins, pair, real
from vkinfer.nn.variables import Variable


class Layer(Settings):
    """The base of the layers of this module."""

    @abstractmethod
    def _forward(self, x: Value, scope: Scope) -> Value:
        """Return the result for a batch."""


@dataclass(frozen=True, init=False)
class Sequential:
    """Layers, each of which feeds the next. They are named by their positions: "0", "1", and "2.0" where nested."""

    layers: "tuple[Layer | Sequential, ...]"

    def __init__(self, *layers: "Layer | Sequential") -> None:
        for layer in layers:
            if not isinstance(layer, Layer | Sequential):
                raise InputError(f"Sequential takes layers, as in Sequential(Dense(10), ReLU()), not {layer!r}")
        object.__setattr__(self, "layers", layers)


def named_layers(network: Sequential, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """List the layers in the order in which they run."""
    for number, layer in enumerate(network.layers):
        if isinstance(layer, Sequential):
            yield from named_layers(layer, f"{prefix}{number}.")
        else:
            yield f"{prefix}{number}", layer


def _zeros(_: np.random.Generator, shape: Shape) -> Array:
    return np.zeros(shape, FLOAT32)


def _ones(_: np.random.Generator, shape: Shape) -> Array:
    return np.ones(shape, FLOAT32)


def _weights(scope: Scope, shape: Shape, bias: bool) -> tuple[Value, Value | None]:
    """Return the weights [outputs, inputs, *window] of a matmul or a convolution, and its bias."""

    def initial(generator: np.random.Generator, sizes: Shape) -> Array:
        return (generator.random(sizes, np.float32) * 2 - 1) / math.sqrt(math.prod(shape[1:]))

    weight = scope.parameter(Variable(f"{scope.layer}.weight", shape, initial, is_matmul_weight=True))
    return weight, scope.parameter(Variable(f"{scope.layer}.bias", shape[:1], initial)) if bias else None


def _scale_and_shift(scope: Scope, size: int) -> tuple[Value, Value]:
    scale = scope.parameter(Variable(f"{scope.layer}.weight", (size,), _ones))
    return scale, scope.parameter(Variable(f"{scope.layer}.bias", (size,), _zeros))


def _require_images(x: Value, window: ops.Window) -> None:
    if x.rank != 4:
        raise ShapeError(f"needs samples of [channels, height, width], not {list(x.shape[1:])}")
    if 0 in window.output(x.shape[2:]):
        raise ShapeError(f"a window of {list(window.extents)} does not fit images of {list(x.shape[2:])}")


@dataclass(frozen=True)
class Dense(Layer):
    """A linear map of the last axis to `units` features."""

    units: int
    _: KW_ONLY
    bias: bool = True
    _checks: ClassVar[dict[str, Check]] = {"units": check_integer, "bias": flag}

    def _forward(self, x: Value, scope: Scope) -> Value:
        weight, bias = _weights(scope, (self.units, x.shape[-1]), self.bias)
        y = ops.matmul(x, ops.transpose(weight, (1, 0)))
        return y if bias is None else y + bias


@dataclass(frozen=True)
class Conv2d(Layer):
    """A convolution of [channels, height, width]. Sizes are a height and a width, or one number for both."""

    filters: int
    size: int | tuple[int, int]
    _: KW_ONLY
    stride: int | tuple[int, int] = 1
    padding: int | tuple[int, int] = 0
    dilation: int | tuple[int, int] = 1
    groups: int = 1
    bias: bool = True
    _checks: ClassVar[dict[str, Check]] = {
        "filters": check_integer,
        "size": pair,
        "stride": pair,
        "padding": margins,
        "dilation": pair,
        "groups": check_integer,
        "bias": flag,
    }

    def _forward(self, x: Value, scope: Scope) -> Value:
        window = window_of(self)
        _require_images(x, window)
        if x.shape[1] % self.groups:
            raise ShapeError(f"{x.shape[1]} channels cannot form {self.groups} groups")
        weight, bias = _weights(scope, (self.filters, x.shape[1] // self.groups, *window.size), self.bias)
        y = ops.conv(x, weight, window, self.groups)
        return y if bias is None else y + ops.reshape(bias, (-1, 1, 1))


@dataclass(frozen=True)
class MaxPool2d(Layer):
    """The maximum of each window of [channels, height, width]. The stride is the size unless it is given."""

    size: int | tuple[int, int]
    _: KW_ONLY
    stride: int | tuple[int, int] | None = None
    padding: int | tuple[int, int] = 0
    _checks: ClassVar[dict[str, Check]] = {
        "size": pair,
        "stride": lambda name, stride: None if stride is None else pair(name, stride),
        "padding": margins,
    }

    def _forward(self, x: Value, scope: Scope) -> Value:
        window = window_of(self)
        _require_images(x, window)
        if any(2 * pad > size for pad, size in zip(window.before, window.size, strict=True)):
            raise ShapeError(f"padding {list(window.before)} is more than half of the window {list(window.size)}")
        return ops.pool("maximum", x, window)


def window_of(layer: Conv2d | MaxPool2d) -> ops.Window:
    """Return a layer's sliding window: its size, strides, dilations and padding."""
    dilation = layer.dilation if isinstance(layer, Conv2d) else 1
    sizes = (layer.size, layer.stride or layer.size, dilation, layer.padding, layer.padding)
    return ops.Window(*[(size, size) if isinstance(size, int) else size for size in sizes])


@dataclass(frozen=True)
class Flatten(Layer):
    """Makes each sample a vector."""

    def _forward(self, x: Value, scope: Scope) -> Value:
        return ops.reshape(x, (x.shape[0], -1))


@dataclass(frozen=True)
class ReLU(Layer):
    """Replaces negative elements by zero."""

    def _forward(self, x: Value, scope: Scope) -> Value:
        return ops.relu(x)


@dataclass(frozen=True, kw_only=True)
class BatchNorm(Layer):
    """Normalises each sample's first axis: by the batch's statistics in training, and else by their running means."""

    momentum: float = 0.1
    epsilon: float = 1e-5
    _checks: ClassVar[dict[str, Check]] = {"momentum": fraction, "epsilon": real}

    def _forward(self, x: Value, scope: Scope) -> Value:
        channels, others = x.shape[1], [0, *range(2, x.rank)]

        def spread(vector: Value) -> Value:
            return ops.reshape(ops.cast(vector, FLOAT32), (channels, *[1] * (x.rank - 2)))

        scale, shift = _scale_and_shift(scope, channels)
        names = f"{scope.layer}.running_mean", f"{scope.layer}.running_var"
        mean = scope.statistic(Variable(names[0], (channels,), _zeros))
        variance = scope.statistic(Variable(names[1], (channels,), _ones))
        wide, count = ops.cast(x, FLOAT32), x.size // channels
        # One value per channel, as in a last batch of one sample, has no variance. The running statistics are used.
        if scope.training and count > 1:
            running = mean, variance
            mean = ops.mean(wide, others)
            variance = ops.mean(ops.power(wide - spread(mean), 2), others)
            for name, old, new in zip(names, running, (mean, variance * (count / (count - 1))), strict=True):
                scope.updates[name] = old + (new - old) * self.momentum
        factor = spread(scale) / ops.sqrt(spread(variance) + self.epsilon)
        return ops.cast((wide - spread(mean)) * factor + spread(shift), x.dtype)


@dataclass(frozen=True, kw_only=True)
class LayerNorm(Layer):
    """Normalises the last axis."""

    epsilon: float = 1e-5
    _checks: ClassVar[dict[str, Check]] = {"epsilon": real}

    def _forward(self, x: Value, scope: Scope) -> Value:
        scale, shift = _scale_and_shift(scope, x.shape[-1])
        return ops.normalize(x, -1, self.epsilon) * scale + shift


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales the others to keep the mean."""

    rate: float = 0.5
    _checks: ClassVar[dict[str, Check]] = {"rate": fraction}

    def _forward(self, x: Value, scope: Scope) -> Value:
        if not (scope.training and self.rate):
            return x
        dropped = scope.random_bits(x) < int(self.rate * 2**32)
        return ops.cast(ops.where(dropped, 0, ops.cast(x, FLOAT32) * (1 / (1 - self.rate))), x.dtype)


@dataclass(frozen=True)
class Embedding(Layer):
    """Replaces each integer below `count` by a vector of `size` features. It can only be the first layer."""

    count: int
    size: int
    _checks: ClassVar[dict[str, Check]] = {"count": check_integer, "size": check_integer}

    def _forward(self, x: Value, scope: Scope) -> Value:
        if x.dtype == scope.dtype:
            raise ShapeError("takes integers, so it must be the first layer")

        def initial(generator: np.random.Generator, shape: Shape) -> Array:
            return generator.standard_normal(shape, np.float32)

        return ops.take(scope.parameter(Variable(f"{scope.layer}.weight", (self.count, self.size), initial)), x)
