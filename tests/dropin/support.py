"""A model whose results are exact, so that two runtimes agree to the bit."""

import numpy as np
from onnx import TensorProto, helper
from onnx.helper import make_node

from tests.support.models import make_model

X = np.float32([[1, -2, 3], [4, 5, -6]])
W = np.float32([10, 20, 30])


def model(*, overridable=False):
    """sum = x + w, and negated = -x."""

    def rows(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 3])

    inputs = [rows("x"), *[helper.make_tensor_value_info("w", TensorProto.FLOAT, [3])] * overridable]
    nodes = [make_node("Add", ["x", "w"], ["sum"], "add"), make_node("Neg", ["x"], ["negated"], "neg")]
    return make_model(nodes, inputs, [rows("sum"), rows("negated")], {"w": W})


MODEL = model().SerializeToString()


def raises(kind, function, *arguments, **keywords):
    """Whether the call raises that kind of error. Any other kind fails the test."""
    try:
        function(*arguments, **keywords)
    except kind:
        return True
    return False


def described(arguments):
    return [(argument.name, argument.type, argument.shape) for argument in arguments]
