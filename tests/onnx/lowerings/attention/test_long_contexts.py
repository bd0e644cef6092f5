"""The memory of attention is linear in the number of tokens. These tests plan without a device."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.helper import make_node

from tests.support.attention import attend
from tests.support.graphs import SOFTWARE
from tests.support.kernel_choices import LARGE, always, shaders
from tests.support.models import make_model
from tests.support.plans import arena_bytes, assert_within_limits, constant_storages
from vkinfer import ops
from vkinfer.compiler import compile_graph
from vkinfer.core.dtypes import FLOAT16, FLOAT32, INT32, INT64
from vkinfer.core.graph import placeholder, shape_tensor
from vkinfer.core.symbolic import ShapeEnv, upper_bound
from vkinfer.kernels.attention.flash_tiling import listed_tilings
from vkinfer.kernels.base.task import Target
from vkinfer.onnx.interpreting.interpreter import interpret
from vkinfer.onnx.ir.registry import NodeInfo
from vkinfer.onnx.loading.loader import load
from vkinfer.onnx.lowerings.attention.grouped_query import group_query_attention
from vkinfer.onnx.lowerings.attention.multi_head import multi_head_attention
from vkinfer.onnx.lowerings.attention.standard import attention

NODE = NodeInfo("Attention", 25, outputs=3)
LENGTHS = [16_385, 20_000, 131_072]


def standard(x, heads):
    lengths, sizes = placeholder(INT64, [1]), {"q_num_heads": heads, "kv_num_heads": heads}
    return attention(x, x, x, None, None, None, lengths, is_causal=1, softcap=50.0, node=NODE, **sizes)[0]


def multi_head(x, heads):
    padding = placeholder(INT32, x.shape[:2])
    return multi_head_attention(x, x, x, None, padding, num_heads=heads, unidirectional=1, node=NODE)[0]


def grouped_query(x, heads):
    inputs = [x, x, x, None, None, placeholder(INT32, [1]), shape_tensor([x.shape[1]], (), INT32)]
    options = {"head_sink": placeholder(x.dtype, [heads]), "local_window_size": 4096}
    return group_query_attention(*inputs, num_heads=heads, kv_num_heads=heads, **options)[0]


def assert_linear(output, target, copies):
    """Check that the plan's scratch memory and constants are at most so many `copies` of its output.

    A narrow head may take a few MiB more, for splits of the keys that fill the device.
    """
    plan = compile_graph([output], target)
    assert_within_limits(plan, target.traits)
    constants = sum(storage.nbytes for storage in constant_storages(plan))
    assert arena_bytes(plan) + constants <= copies * upper_bound(output.size) * 4 + (8 << 20)
    return plan


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
@pytest.mark.parametrize("tokens", LENGTHS)
@pytest.mark.parametrize("operator", [standard, multi_head, grouped_query])
def test_each_operator(operator, tokens, dtype, symbolic):
    for heads, width in [(1, 8), (16, 128)]:
        length = ShapeEnv().variable(tokens, 2, tokens + 5000) if symbolic else tokens
        output = operator(placeholder(dtype, (1, length, heads * width)), heads)
        assert_linear(output, Target(LARGE, half=dtype == FLOAT16), 3)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("width", [3, 15, 80, 256, 512])
def test_any_head_size(width, fuse, half):
    for tokens in LENGTHS:
        x = placeholder(FLOAT32, (1, 2, tokens, width))
        assert_linear(ops.attend(x, x, x, causal=True), Target(LARGE, half=half, fuse=fuse), 6)


@pytest.mark.parametrize("tokens", LENGTHS)
def test_an_exporters_arithmetic(tokens):
    x = placeholder(FLOAT32, (1, tokens, 8))
    assert_linear(attend(x, x, x), Target(LARGE), 3)


@pytest.mark.parametrize(
    ("tokens", "width", "splits"), [(16_384, 64, 1), (16_385, 8, 2), (131_072, 8, 8), (16_384, 256, 4)]
)
def test_a_software_driver_splits_the_keys_unless_a_window_bounds_them(tokens, width, splits):
    x, target = placeholder(FLOAT32, (1, 1, tokens, width)), Target(replace(LARGE, family=SOFTWARE))
    plan = assert_linear(ops.attend(x, x, x, causal=True), target, 1.5 * splits)
    assert plan.launches[0].params["splits"] == splits
    assert shaders(compile_graph([ops.attend(x, x, x, window=(4000, 0))], target)) == ["attention_fma"]


def test_splits_that_were_tuned_for_few_queries_serve_only_few():
    target = Target(LARGE, tuned=always(replace(listed_tilings(False, LARGE.family)[0], splits=16)))
    for queries, splits in [(100, 16), (100_000, 1)]:
        shape_env = ShapeEnv()
        x = placeholder(FLOAT32, (1, 1, shape_env.variable(queries, 2, 200_000, typical=64), 64))
        plan = compile_graph([ops.attend(x, x, x)], target)
        assert plan.launches[0].params["splits"] == splits
        assert arena_bytes(plan) <= 80 << 20


def test_a_total_length_from_data_leaves_one_plan_for_every_step():
    for capacity in (None, 4096):  # a cache that grows, and one that is preallocated
        shape_env = ShapeEnv()
        past = placeholder(FLOAT32, (1, 1, capacity or shape_env.variable(9, 2, 900), 8))
        total = shape_tensor([shape_env.variable(10, 0, 4000, from_data=True)], (), INT32)
        x, last = placeholder(FLOAT32, (1, 1, 8)), placeholder(INT32, [1])
        outputs = group_query_attention(x, x, x, past, past, last, total, num_heads=1, kv_num_heads=1)
        compile_graph(outputs, Target(LARGE))
        entries = shape_env.evaluator([outputs[1].shape[2]])
        for tokens in range(3, 900):
            assert entries(*[tokens - 1] * (not capacity), tokens) == [capacity or tokens]


def test_an_exporter_s_scores_may_pass_the_limit_on_elements_since_they_are_not_stored():
    nodes = [make_node("Transpose", ["x"], ["t"], perm=[0, 1, 3, 2]), make_node("MatMul", ["x", "t"], ["scores"])]
    nodes += [make_node("Softmax", ["scores"], ["weights"]), make_node("MatMul", ["weights", "x"], ["y"])]
    graph = load(make_model(nodes, {"x": np.zeros((1, 2, 3, 64), np.float32)}))
    (output,) = interpret(graph, {"x": placeholder(FLOAT32, (1, 2, LENGTHS[-1], 64))})
    assert_linear(output, Target(LARGE), copies=1)
