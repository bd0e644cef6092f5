"""A convolution of an image that was doubled by nearest neighbours."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.support.graphs import check, make_engine, model_plan, plan_of, whole
from tests.support.kernel_choices import LARGE
from vkinfer import ops
from vkinfer.kernels.base.task import Target

SAME = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def layer(factors=(2, 2), window=SAME):
    weights = ops.constant(whole(12, 32, 3, 3, low=-1, high=1))

    def function(x):
        pairs = list(zip(x.shape, (1, *factors, 1), strict=True))
        repeated = ops.broadcast_to(ops.unsqueeze(x, (1, 3, 5, 7)), [size for pair in pairs for size in pair])
        image = ops.reshape(repeated, [size * factor for size, factor in pairs])
        return ops.relu(ops.conv(ops.move_axis(image, -1, 1), weights, window))

    return function


def depths(plan):
    """The K of each convolution."""
    return {launch.cost.choice.problem.size_k for launch in plan.launches if launch.cost.choice}


@pytest.mark.parametrize("size", [(5, 7), (1, 1)])
def test_four_taps_give_the_result_of_nine(device, size):
    engine, x = make_engine(device, half=True), whole(2, *size, 32, low=-1, high=1)
    assert depths(plan_of(layer(), x, target=engine.target)) == {4 * 32}
    check(engine, layer(), x)


@pytest.mark.parametrize(
    ("half", "function"),
    [(False, layer()), (True, layer((2, 3))), (True, layer(window=ops.Window((3, 3), (1, 1), (1, 1), (0, 0), (0, 0))))],
    ids=["float32", "another factor", "no padding"],
)
def test_other_layers_stay_as_they_are(half, function):
    assert depths(plan_of(function, whole(1, 8, 8, 32), target=Target(LARGE, half=half))) == {9 * 32}


def test_it_is_found_after_the_operator_resize():
    nodes = [
        helper.make_node(
            "Resize",
            ["x", "", "scales"],
            ["large"],
            mode="nearest",
            nearest_mode="floor",
            coordinate_transformation_mode="asymmetric",
        ),
        helper.make_node("Conv", ["large", "w"], ["y"], pads=[1] * 4),
    ]
    constants = [
        numpy_helper.from_array(np.float32([1, 1, 2, 2]), "scales"),
        numpy_helper.from_array(whole(8, 32, 3, 3), "w"),
    ]
    given, result = ([helper.make_tensor_value_info(name, 1, None)] for name in "xy")
    model = helper.make_model(helper.make_graph(nodes, "", given, result, constants))
    assert depths(model_plan(model, {"x": whole(1, 32, 8, 8)}, Target(LARGE, half=True))) == {4 * 32}
