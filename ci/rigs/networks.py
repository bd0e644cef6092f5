"""The benchmark's architectures as ONNX graphs that hold no weights, so that planning one takes a moment.

A run of identical blocks is cut to two, since further ones use the same pipelines.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from benchmarks.cases import BERT_TOKENS, BERT_VOCABULARY
from benchmarks.graphs import MOBILENET_STAGES
from vkinfer.core.graph import Value, placeholder, weight


class Network:
    """Collects nodes. Weights are inputs of the graph, and `given` has a constant of one repeated number for each."""

    def __init__(self, *, quantized: bool = False) -> None:
        self.given: dict[str, Value] = {}
        self._quantized = quantized
        self._nodes: list[Any] = []
        self._constants: list[Any] = []

    def model(self, output: str) -> ModelProto:
        declare = helper.make_tensor_value_info
        inputs = [declare(name, helper.np_dtype_to_tensor_dtype(x.dtype), None) for name, x in self.given.items()]
        outputs = [helper.make_empty_tensor_value_info(output)]
        graph = helper.make_graph(self._nodes, "network", inputs, outputs, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)

    def input(self, *shape: int, dtype: Any = np.float32) -> str:
        return self._give(placeholder(dtype, shape))

    def weight(self, *shape: int, dtype: Any = np.float32) -> str:
        number = 3 if np.issubdtype(dtype, np.integer) else 1 / (3 + len(self.given))
        return self._give(weight(np.broadcast_to(np.array(number, dtype), shape)))

    def _give(self, value: Value) -> str:
        name = f"given{len(self.given)}"
        self.given[name] = value
        return name

    def node(self, op_type: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Return the first output's name. The others add `:1` and so on to it. Inputs may be numbers and lists."""
        name, names = f"{op_type}{len(self._nodes)}", []
        for place, given in enumerate(inputs):
            names.append(given if isinstance(given, str) else f"{name}.{place}")
            if not isinstance(given, str):
                array = np.array(given, np.float32 if isinstance(given, float) else None)
                self._constants.append(numpy_helper.from_array(array, names[-1]))
        results = [name, *(f"{name}:{place}" for place in range(1, outputs))]
        self._nodes.append(helper.make_node(op_type, names, results, name, **attributes))
        return name

    def conv(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1, group: int = 1, pad: int = -1) -> str:
        shape = (outputs, inputs // group, size, size)
        window: dict[str, Any] = {"strides": [stride] * 2, "pads": [size // 2 if pad < 0 else pad] * 4, "group": group}
        if not self._quantized:
            return self.node("Conv", x, self.weight(*shape), self.weight(outputs), **window)
        scale, zero, bias = 0.02, np.int8(0), self.weight(outputs, dtype=np.int32)
        operands = (self.node("QuantizeLinear", x, scale, zero), scale, zero, self.weight(*shape, dtype=np.int8))
        y = self.node("QLinearConv", *operands, scale, zero, scale, zero, bias, **window)
        return self.node("DequantizeLinear", y, scale, zero)

    def conv_relu(self, x: str, *sizes: int, **options: int) -> str:
        return self.node("Relu", self.conv(x, *sizes, **options))

    def linear(self, x: str, inputs: int, outputs: int) -> str:
        if self._quantized:
            q = self.node("DynamicQuantizeLinear", x, outputs=3)
            sums = self.node("MatMulInteger", q, self.weight(inputs, outputs, dtype=np.int8), f"{q}:2", np.int8(0))
            y = self.node("Mul", self.node("Cast", sums, to=1), self.node("Mul", f"{q}:1", 0.01))
        else:
            y = self.node("MatMul", x, self.weight(inputs, outputs))
        return self.node("Add", y, self.weight(outputs))

    def norm(self, x: str, width: int) -> str:
        return self.node("LayerNormalization", x, self.weight(width), self.weight(width))

    def gelu(self, x: str) -> str:
        gate = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, gate), 0.5)

    def silu(self, x: str) -> str:
        return self.node("Mul", x, self.node("Sigmoid", x))

    def attention(self, x: str, width: int, heads: int, mask: str | None = None) -> str:
        node = self.node
        parts = [node("Reshape", self.linear(x, width, width), [0, 0, heads, width // heads]) for _ in "qkv"]
        orders = ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        q, k, v = (node("Transpose", part, perm=order) for part, order in zip(parts, orders, strict=True))
        scores = node("MatMul", node("Mul", q, (width // heads) ** -0.25), node("Mul", k, (width // heads) ** -0.25))
        mixed = node("MatMul", node("Softmax", node("Add", scores, mask) if mask else scores), v)
        return self.linear(node("Reshape", node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width]), width, width)

    def feed_forward(self, x: str, width: int) -> str:
        return self.linear(self.gelu(self.linear(x, width, 4 * width)), 4 * width, width)

    def encoder(self, x: str, width: int, heads: int) -> str:
        for _ in range(2):
            x = self.node("Add", x, self.attention(self.norm(x, width), width, heads))
            x = self.node("Add", x, self.feed_forward(self.norm(x, width), width))
        return self.norm(x, width)

    def classes(self, x: str, width: int) -> str:
        return self.node("Gemm", x, self.weight(1000, width), self.weight(1000), transB=1)

    def pooled(self, x: str) -> str:
        return self.node("Flatten", self.node("GlobalAveragePool", x))


def squeezenet(g: Network, batch: int) -> str:
    x, channels = g.conv_relu(g.input(batch, 3, 224, 224), 3, 64, 3, 2, pad=0), 64
    for stage in ((16, 16), (32, 32), (48, 48, 64, 64)):
        x = g.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
        for width in stage:
            squeezed = g.conv_relu(x, channels, width, 1)
            x = g.node("Concat", *(g.conv_relu(squeezed, width, 4 * width, size) for size in (1, 3)), axis=1)
            channels = 8 * width
    return g.pooled(g.conv_relu(x, channels, 1000, 1))


def mobilenet(g: Network, batch: int) -> str:
    def relu6(x: str) -> str:
        return g.node("Clip", x, 0.0, 6.0)

    x, channels = relu6(g.conv(g.input(batch, 3, 224, 224), 3, 32, 3, 2)), 32
    for stage, (width, blocks, stride) in enumerate(MOBILENET_STAGES):
        for block in range(min(blocks, 2)):
            inner = 6 * channels if stage else channels
            y = relu6(g.conv(x, channels, inner, 1)) if stage else x
            y = g.conv(relu6(g.conv(y, inner, inner, 3, 1 if block else stride, inner)), inner, width, 1)
            x, channels = g.node("Add", x, y) if block else y, width
    return g.classes(g.pooled(relu6(g.conv(x, channels, 1280, 1))), 1280)


def resnet50(g: Network, batch: int) -> str:
    x, channels = g.conv_relu(g.input(batch, 3, 224, 224), 3, 64, 7, 2), 64
    x = g.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, first_stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
        for stride in (first_stride, 1):
            y = g.conv(g.conv_relu(g.conv_relu(x, channels, width, 1), width, width, 3, stride), width, 4 * width, 1)
            skip = x if channels == 4 * width else g.conv(x, channels, 4 * width, 1, stride)
            x, channels = g.node("Relu", g.node("Add", y, skip)), 4 * width
    return g.classes(g.pooled(x), channels)


def vit(g: Network, batch: int) -> str:
    patches = g.node("Reshape", g.conv(g.input(batch, 3, 224, 224), 3, 768, 16, 16, pad=0), [0, 0, -1])
    x = g.node("Concat", g.weight(batch, 1, 768), g.node("Transpose", patches, perm=[0, 2, 1]), axis=1)
    x = g.encoder(g.node("Add", x, g.weight(1, 197, 768)), 768, 12)
    return g.classes(g.node("Gather", x, 0, axis=1), 768)


def bert(g: Network, batch: int) -> str:
    tokens, seen = (g.input(batch, BERT_TOKENS, dtype=np.int64) for _ in range(2))
    hidden = g.node("Sub", 1.0, g.node("Cast", g.node("Unsqueeze", seen, [1, 2]), to=1))
    mask = g.node("Expand", g.node("Mul", hidden, float(np.finfo(np.float32).min)), [1, 1, BERT_TOKENS, 1])
    words = g.node("Gather", g.weight(BERT_VOCABULARY, 768), tokens)
    x = g.norm(g.node("Add", words, g.weight(1, BERT_TOKENS, 768)), 768)
    for _ in range(2):
        x = g.norm(g.node("Add", g.attention(x, 768, 12, mask), x), 768)
        x = g.norm(g.node("Add", g.feed_forward(x, 768), x), 768)
    return x


def convnext(g: Network, batch: int) -> str:
    def norm_channels(x: str, width: int) -> str:
        return g.node("Transpose", g.norm(g.node("Transpose", x, perm=[0, 2, 3, 1]), width), perm=[0, 3, 1, 2])

    x = norm_channels(g.conv(g.input(batch, 3, 224, 224), 3, 96, 4, 4, pad=0), 96)
    for width in (96, 192, 384, 768):
        if width > 96:
            x = g.conv(norm_channels(x, width // 2), width // 2, width, 2, 2, pad=0)
        for _ in range(2):
            y = g.norm(g.node("Transpose", g.conv(x, width, width, 7, group=width), perm=[0, 2, 3, 1]), width)
            y = g.node("Transpose", g.feed_forward(y, width), perm=[0, 3, 1, 2])
            x = g.node("Add", g.node("Mul", g.weight(width, 1, 1), y), x)
    return g.classes(g.norm(g.pooled(x), 768), 768)


def efficientnet(g: Network, batch: int) -> str:
    x, channels = g.silu(g.conv(g.input(batch, 3, 224, 224), 3, 32, 3, 2)), 32
    stages = ((16, 3, [1]), (24, 3, [2, 1]), (40, 5, [2, 1]), (80, 3, [2, 1]), (112, 5, [1, 1]), (192, 5, [2, 1]))
    for stage, (width, size, strides) in enumerate((*stages, (320, 3, [1]))):
        for stride in strides:
            inner = 6 * channels if stage else channels
            y = g.silu(g.conv(x, channels, inner, 1)) if stage else x
            y = g.silu(g.conv(y, inner, inner, size, stride, inner))
            squeezed = g.silu(g.conv(g.node("GlobalAveragePool", y), inner, channels // 4, 1))
            y = g.node("Mul", g.node("Sigmoid", g.conv(squeezed, channels // 4, inner, 1)), y)
            y = g.conv(y, inner, width, 1)
            x, channels = g.node("Add", y, x) if width == channels else y, width
    return g.classes(g.pooled(g.silu(g.conv(x, channels, 1280, 1))), 1280)


def unet(g: Network, batch: int, widths: Sequence[int] = (32, 64, 128, 256, 512)) -> str:
    def twice(x: str, inputs: int, outputs: int) -> str:
        return g.conv_relu(g.conv_relu(x, inputs, outputs, 3), outputs, outputs, 3)

    x, skips = twice(g.input(batch, 3, 512, 512), 3, widths[0]), []
    for width in widths[1:]:
        skips.append(x)
        x = twice(g.node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]), width // 2, width)
    for width in widths[-2::-1]:
        x = g.node("ConvTranspose", x, g.weight(2 * width, width, 2, 2), g.weight(width), strides=[2, 2])
        x = twice(g.node("Concat", skips.pop(), x, axis=1), 2 * width, width)
    return g.conv(x, widths[0], 2, 1)


def whisper(g: Network, batch: int) -> str:
    x = g.input(batch, 80, 3000)
    for channels, stride in ((80, 1), (384, 2)):
        x = g.gelu(g.node("Conv", x, g.weight(384, channels, 3), g.weight(384), strides=[stride], pads=[1, 1]))
    return g.encoder(g.node("Add", g.node("Transpose", x, perm=[0, 2, 1]), g.weight(1500, 384)), 384, 6)


def recurrent(g: Network, batch: int) -> str:
    """A bidirectional LSTM whose units one workgroup can hold, and then a GRU that is too large for that."""
    weights = (g.weight(2, 4 * 128, 64), g.weight(2, 4 * 128, 128), g.weight(2, 8 * 128))
    x = g.node("LSTM", g.input(100, batch, 64), *weights, hidden_size=128, direction="bidirectional")
    x = g.node("Reshape", g.node("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])
    weights = (g.weight(1, 3 * 1024, 256), g.weight(1, 3 * 1024, 1024), g.weight(1, 6 * 1024))
    return g.node("GRU", x, *weights, hidden_size=1024, linear_before_reset=1)


def wide_heads(g: Network, batch: int) -> str:
    """Attention with the heads of large language models: 128 wide, and 256."""
    return g.attention(g.attention(g.input(batch, 512, 2048), 2048, 16), 2048, 8)


def group_norms(g: Network, batch: int) -> str:
    """Group norms as PyTorch exports them: on an input whose rows are long, and then between convolutions."""
    x, channels = g.input(batch, 32, 128, 128), 32
    for groups in (2, 32):
        rows = g.node("Reshape", x, [0, groups, -1])
        x = g.node("InstanceNormalization", rows, g.weight(groups), g.weight(groups))
        x = g.node("Mul", g.node("Reshape", x, [0, channels, 128, 128]), g.node("Abs", g.weight(channels, 1, 1)))
        x, channels = g.conv(g.silu(x), channels, 320, 1), 320
    return x


def upsampling(g: Network, batch: int) -> str:
    """A decoder's doubling of the image before a convolution, with many channels and with few."""
    x, channels = g.conv(g.input(batch, 64, 16, 16), 64, 320, 1), 320
    nearest: dict[str, Any] = {"nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}
    for filters in (320, 64, 64):
        doubled = g.node("Resize", x, "", np.array([1, 1, 2, 2], np.float32), **nearest)
        x, channels = g.node("LeakyRelu", g.conv(doubled, channels, filters, 3)), filters
    return x


def grid_attention(g: Network, batch: int) -> str:
    """Segment Anything's attention, whose bias has a term for each row of keys and one for each column."""
    results = []
    for side in (14, 32):
        rows, columns = (g.input(batch, 12, side * side, *shape) for shape in ((side, 1), (1, side)))
        bias = g.node("Reshape", g.node("Add", rows, columns), [0, 0, 0, -1])
        results.append(g.attention(g.input(batch, side * side, 768), 768, 12, bias))
    return g.node("Concat", *results, axis=1)


def activations(g: Network, batch: int) -> str:
    """A vocoder's residual block, ELU, Mish and Snake, and then a division by each pixel's length."""
    x = g.conv(g.input(batch, 64, 64, 64), 64, 64, 3)
    x = g.node("Add", x, g.conv(g.node("LeakyRelu", x, alpha=0.1), 64, 64, 3))
    x = g.conv(g.node("Elu", g.conv(x, 64, 64, 3)), 64, 64, 1)
    x = g.conv(g.node("Mul", x, g.node("Tanh", g.node("Softplus", x))), 64, 64, 1)
    wave = g.node("Pow", g.node("Sin", g.node("Mul", x, g.weight(64, 1, 1))), 2.0)
    x = g.node("Add", x, g.node("Mul", wave, g.weight(64, 1, 1)))
    deviations = g.node("Sub", x, g.weight(64, 1, 1))
    return g.node("Div", x, g.node("ReduceL2", deviations, [1]))


def warps(g: Network, batch: int) -> str:
    """GridSample of a feature map, and of an image with three channels."""
    grid = g.input(batch, 64, 64, 2)
    features = g.node("GridSample", g.conv(g.input(batch, 32, 64, 64), 32, 32, 1), grid)
    return g.node("Concat", features, g.node("GridSample", g.input(batch, 3, 64, 64), grid), axis=1)
