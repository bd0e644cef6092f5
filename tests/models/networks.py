"""ResNet-18 and SqueezeNet 1.1 as ONNX models, built without PyTorch from weights under torchvision's names."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# Position in `features`: squeeze and expand channels.
FIRES = {
    3: (16, 64),
    4: (16, 64),
    6: (32, 128),
    7: (32, 128),
    9: (48, 192),
    10: (48, 192),
    11: (64, 256),
    12: (64, 256),
}


class Network:
    def __init__(self, weights):
        self.weights = weights
        self.nodes = []

    def add(self, operator, *inputs, **attributes):
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], name=output, **attributes))
        return output

    def conv(self, x, layer, stride=1, pad=0):
        parameters = [name for name in (f"{layer}.weight", f"{layer}.bias") if name in self.weights]
        return self.add("Conv", x, *parameters, strides=[stride] * 2, pads=[pad] * 4)

    def batch_norm(self, x, layer):
        parameters = [f"{layer}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        return self.add("BatchNormalization", x, *parameters)

    def model(self, logits):
        """From "image", of any batch and size, to 1,000 "logits"."""
        nodes = [*self.nodes, helper.make_node("Identity", [logits], ["logits"])]
        used = {name for node in nodes for name in node.input}
        graph = helper.make_graph(
            nodes,
            "classifier",
            [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 3, "height", "width"])],
            [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
            [numpy_helper.from_array(array, name) for name, array in self.weights.items() if name in used],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet18(weights):
    net = Network(weights)
    x = net.add("Relu", net.batch_norm(net.conv("image", "conv1", stride=2, pad=3), "bn1"))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        y = net.batch_norm(net.conv(x, f"{block}.conv1", stride=2 if shrinks else 1, pad=1), f"{block}.bn1")
        y = net.batch_norm(net.conv(net.add("Relu", y), f"{block}.conv2", pad=1), f"{block}.bn2")
        if shrinks:
            x = net.batch_norm(net.conv(x, f"{block}.downsample.0", stride=2), f"{block}.downsample.1")
        x = net.add("Relu", net.add("Add", y, x))
    x = net.add("Flatten", net.add("GlobalAveragePool", x))
    return net.model(net.add("Gemm", x, "fc.weight", "fc.bias", transB=1))


def squeezenet(weights):
    net = Network(weights)
    x = net.add("Relu", net.conv("image", "features.0", stride=2))
    for index in range(2, 13):
        if index not in FIRES:
            x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1)
            continue
        x = net.add("Relu", net.conv(x, f"features.{index}.squeeze"))
        narrow = net.add("Relu", net.conv(x, f"features.{index}.expand1x1"))
        wide = net.add("Relu", net.conv(x, f"features.{index}.expand3x3", pad=1))
        x = net.add("Concat", narrow, wide, axis=1)
    x = net.add("Relu", net.conv(x, "classifier.1"))
    return net.model(net.add("Flatten", net.add("GlobalAveragePool", x)))


def squeezenet_weights():
    """Seeded, and scaled as He proposed so that activations neither vanish nor grow."""
    layers = {"features.0": (64, 3, 3), "classifier.1": (1000, 512, 1)}
    channels = 64
    for index, (squeeze, expand) in FIRES.items():
        layers[f"features.{index}.squeeze"] = (squeeze, channels, 1)
        layers[f"features.{index}.expand1x1"] = (expand, squeeze, 1)
        layers[f"features.{index}.expand3x3"] = (expand, squeeze, 3)
        channels = 2 * expand
    rng = np.random.default_rng(0)
    weights = {}
    for layer, (outputs, inputs, side) in layers.items():
        deviation = np.sqrt(2 / (inputs * side * side))
        weights[f"{layer}.weight"] = rng.normal(0, deviation, (outputs, inputs, side, side)).astype(np.float32)
        weights[f"{layer}.bias"] = rng.normal(0, 0.1, outputs).astype(np.float32)
    return weights
