"""A module outside the compiler can register a primitive's pattern rewrite and its partition rule."""

from dataclasses import dataclass

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, normal, plan_of
from tests.support.plans import assert_within_limits, names
from vkinfer import ops
from vkinfer.core.elementwise import Map
from vkinfer.core.errors import UnsupportedError
from vkinfer.core.graph import apply
from vkinfer.core.primitive import Primitive
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.partitioning import independent
from vkinfer.kernels.base.registry import PARTITION_RULES, PATTERN_REWRITES, partition_rule, pattern_rewrite
from vkinfer.kernels.base.task import PLANNERS, Target, planner
from vkinfer.ops.matching import is_map
from vkinfer.ops.reductions import Reduce, Softmax

X = normal(64, 32)


@pytest.fixture(autouse=True)
def _restore_registries():
    saved = [(registry, dict(registry)) for registry in (PATTERN_REWRITES, PARTITION_RULES, PLANNERS)]
    yield
    for registry, entries in saved:
        registry.clear()
        registry.update(entries)


@dataclass(frozen=True)
class ToySoftmax(Primitive):
    """A primitive that the compiler does not know. It runs on the softmax kernel."""

    def reference(self, *arrays):
        return np.exp(arrays[0]) / np.exp(arrays[0]).sum(-1, keepdims=True)


def written_out(x):
    return ops.exp(x) / ops.reduce("add", ops.exp(x), [1], keepdims=True)


@pytest.fixture
def toy_kernel():
    planner(ToySoftmax)(PLANNERS[Softmax])

    @pattern_rewrite("divide")
    def recognise(value, target):
        top, bottom = value.inputs
        if is_map(top, "exp") and isinstance(bottom.op, Reduce) and bottom.inputs[0] is top:
            return apply(ToySoftmax(), top.inputs, value.dtype, value.shape)
        return None


def test_a_graph_without_the_rewrite_keeps_its_launches():
    assert names(plan_of(written_out, X)) == ["map", "reduce", "map"]


@pytest.mark.parametrize("half", [False, True])
def test_a_registered_rewrite_is_used(toy_kernel, half):
    assert names(plan_of(written_out, X, target=Target(Traits(), half=half))) == ["softmax"]


def test_rewrites_are_skipped_when_fusion_is_off(toy_kernel):
    assert "softmax" not in names(plan_of(written_out, X, target=Target(Traits(), fuse=False)))


def test_the_rewritten_graph_gives_the_same_result(toy_kernel, device):
    check(make_engine(device), written_out, X, tolerance=1e-5)


def test_a_registered_partition_rule_is_used(toy_kernel):
    target = Target(Traits(max_binding_bytes=4096))
    with pytest.raises(UnsupportedError, match="ToySoftmax .* cannot be split"):
        plan_of(written_out, X, target=target)

    @partition_rule(ToySoftmax)
    def by_rows(op, value):
        yield independent(value, 0, [0])

    plan = plan_of(written_out, X, target=target)
    assert names(plan).count("softmax") > 1
    assert_within_limits(plan, target.traits)


@pytest.mark.parametrize("registered", ["abcd", "dcba"])
def test_rewrites_are_tried_by_priority_and_then_by_name_until_one_matches(registered):
    tried = []
    for name in registered:

        def rewrite(value, target, name=name):
            tried.append(name)
            return value if name == "b" else None

        rewrite.__qualname__ = name
        pattern_rewrite(Softmax, priority=1 if name == "d" else 0)(rewrite)

    plan_of(ops.softmax, X)
    assert tried == ["d", "a", "b"]


@pytest.mark.parametrize("root", [Map, "mul"])
def test_a_root_that_could_never_match_is_refused(root):
    with pytest.raises(ValueError, match="name of a function"):
        pattern_rewrite(root)


def test_a_rewrite_that_changes_the_dtype_is_named():
    @pattern_rewrite(Softmax)
    def careless(value, target):
        return ops.cast(value, np.dtype(np.float16))

    with pytest.raises(AssertionError, match="careless"):
        plan_of(ops.softmax, X)
