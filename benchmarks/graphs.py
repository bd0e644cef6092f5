"""Networks written directly as ONNX graphs with seeded weights, for probes that must not wait for an export."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.cases import Array


class _Graph:
    """Collects nodes from the input "x". Its weights keep activations near unit scale."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def node(self, op_type: str, *inputs: str | Array | np.generic, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        name = f"{op_type}{len(self._nodes)}"
        names = [given if isinstance(given, str) else f"{name}.{place}" for place, given in enumerate(inputs)]
        for own, given in zip(names, inputs, strict=True):
            if not isinstance(given, str):
                self._constants.append(numpy_helper.from_array(np.asarray(given), own))
        self._nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def normal(self, deviation: float, *shape: int) -> Array:
        return self._rng.standard_normal(shape, np.float32) * deviation

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        product = self.node("MatMul", x, self.normal(inputs**-0.5, inputs, outputs))
        return self.node("Add", product, self.normal(0.1, outputs))

    def norm(self, x: str, width: int) -> str:
        return self.node("LayerNormalization", x, 1 + self.normal(0.1, width), self.normal(0.1, width))

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1, group: int = 1) -> str:
        weights = self.normal((inputs // group * size**2) ** -0.5, outputs, inputs // group, size, size)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node("Conv", x, weights, self.normal(0.1, outputs), group=group, **window)

    def classifier(self, x: str, channels: int) -> Any:
        pooled = self.node("Flatten", self.node("GlobalAveragePool", x))
        y = self.node("Gemm", pooled, self.normal(channels**-0.5, 1000, channels), self.normal(0.1, 1000), transB=1)
        return self.model(["batch", 3, "height", "width"], y, ["batch", 1000])

    def model(self, x_shape: Sequence[int | str], y: str, y_shape: Sequence[int | str]) -> Any:
        from onnx import TensorProto, helper

        source = helper.make_tensor_value_info("x", TensorProto.FLOAT, x_shape)
        result = helper.make_tensor_value_info(y, TensorProto.FLOAT, y_shape)
        graph = helper.make_graph(self._nodes, "network", [source], [result], self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def encoder(layers: int = 6, width: int = 384, heads: int = 12) -> Any:
    """BERT's layers, by default in MiniLM's sizes, from embeddings to the last hidden state."""
    g = _Graph()
    x = g.norm("x", width)
    for _ in range(layers):
        split = [g.node("Reshape", g.linear(x, width, width), np.array([0, 0, heads, width // heads])) for _ in "qkv"]
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        q, k, v = (g.node("Transpose", part, perm=order) for part, order in zip(split, orders, strict=True))
        scores = g.node("Div", g.node("MatMul", q, k), np.float32((width // heads) ** 0.5))
        mixed = g.node("Transpose", g.node("MatMul", g.node("Softmax", scores), v), perm=[0, 2, 1, 3])
        attended = g.linear(g.node("Reshape", mixed, np.array([0, 0, width])), width, width)
        x = g.norm(g.node("Add", attended, x), width)
        wide = g.linear(x, width, 4 * width)
        gate = g.node("Add", g.node("Erf", g.node("Div", wide, np.float32(2**0.5))), np.float32(1))
        activated = g.node("Mul", g.node("Mul", wide, gate), np.float32(0.5))
        x = g.norm(g.node("Add", g.linear(activated, 4 * width, width), x), width)
    return g.model(["batch", "tokens", width], x, ["batch", "tokens", width])


def resnet(widths: Sequence[int] = (64, 64, 128, 128, 256, 256, 512, 512)) -> Any:
    """A residual block for each width, by default ResNet-18's, with batch norms folded in."""
    g, channels = _Graph(), widths[0]
    x = g.node("Relu", g.conv("x", 3, channels, 7, 2))
    x = g.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width in widths:
        stride = 1 if width == channels else 2
        branch = g.conv(g.node("Relu", g.conv(x, channels, width, 3, stride)), width, width, 3)
        x = g.node("Relu", g.node("Add", branch, x if stride == 1 else g.conv(x, channels, width, 1, stride)))
        channels = width
    return g.classifier(x, channels)


MOBILENET_STAGES = ((16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1))


def mobilenet(stages: Sequence[tuple[int, int, int]] = MOBILENET_STAGES) -> Any:
    """Inverted residual blocks, by default MobileNetV2's. A stage has a width, a count of blocks and a stride."""
    g, channels = _Graph(), 32

    def relu6(x: str) -> str:
        return g.node("Clip", x, np.float32(0), np.float32(6))

    x = relu6(g.conv("x", 3, channels, 3, 2))
    for stage, (width, blocks, stride) in enumerate(stages):
        for block in range(blocks):
            inner = 6 * channels if stage else channels
            wide = relu6(g.conv(x, channels, inner, 1)) if stage else x
            branch = g.conv(relu6(g.conv(wide, inner, inner, 3, 1 if block else stride, inner)), inner, width, 1)
            x, channels = g.node("Add", branch, x) if block else branch, width
    return g.classifier(relu6(g.conv(x, channels, 4 * channels, 1)), 4 * channels)
