"""A convolution of an image that was doubled by nearest neighbours."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from tests.support.graphs import check, make_engine, model_plan, plan_of, whole
from tests.support.kernel_choices import LARGE, always, assert_symbolic
from tests.support.plans import assert_within_limits, names
from vkinfer import ops
from vkinfer.kernels.base.task import Target
from vkinfer.kernels.matmul import tiling

SAME = ops.Window((3, 3), (1, 1), (1, 1), (1, 1), (1, 1))


def layer(factors=(2, 2), window=SAME, filters=12, channels=32):
    weights, bias = ops.constant(whole(filters, channels, 3, 3, low=-1, high=1)), ops.constant(whole(filters))

    def function(x):
        pairs = list(zip(x.shape, (1, *factors, 1), strict=True))
        repeated = ops.broadcast_to(ops.unsqueeze(x, (1, 3, 5, 7)), [size for pair in pairs for size in pair])
        image = ops.reshape(repeated, [size * factor for size, factor in pairs])
        return ops.relu(ops.move_axis(ops.conv(ops.move_axis(image, -1, 1), weights, window), 1, -1) + bias)

    return function


def depths(plan):
    """The K of each convolution."""
    return {launch.cost.choice.problem.size_k for launch in plan.launches if launch.cost.choice}


@pytest.mark.parametrize("size", [(5, 7), (1, 1)])
def test_four_taps_give_the_result_of_nine(device, size):
    engine, x = make_engine(device, half=True), whole(2, *size, 32, low=-1, high=1)
    assert depths(plan_of(layer(), x, target=engine.target)) == {4 * 32}
    check(engine, layer(), x)


@pytest.mark.parametrize(("filters", "channels"), [(44, 64), (7, 35)])
def test_each_shader_runs_the_phases_in_one_launch(device, filters, channels):
    function, x = layer(filters=filters, channels=channels), whole(2, 9, 11, channels, low=-1, high=1)
    target = make_engine(device, half=True).target
    problem = plan_of(function, x, target=target).launches[0].cost.choice.problem
    for option in {
        (option.workload(problem, target.traits).shader, option.k_slices > 1, option.splits > 1): option
        for option in tiling.options(problem, target.traits)[: 1 if device.traits.software else None][::-1]
    }.values():
        engine = make_engine(device, half=True, tuned=always(option))
        assert names(plan_of(function, x, target=engine.target)) == ["conv", *["reduce"] * (option.splits > 1)]
        check(engine, function, x)


def test_images_of_symbolic_size_and_past_one_binding(device):
    assert_symbolic(
        make_engine(device, half=True), layer(), lambda n: [whole(1, n, 5, 32, low=-1, high=1)], lengths=(9, 10, 11, 7)
    )
    engine, x = make_engine(device, half=True, max_binding_bytes=1 << 15), whole(2, 20, 19, 32, low=-1, high=1)
    assert_within_limits(plan_of(layer(), x, target=engine.target), engine.target.traits)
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
