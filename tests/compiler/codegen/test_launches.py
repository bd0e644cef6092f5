"""Encoding equivalent jobs once gives the same launches as encoding each of them."""

import pytest

from tests.support.graphs import plan_of, whole
from vkinfer import ops
from vkinfer.compiler import plan
from vkinfer.compiler.codegen import launches
from vkinfer.core.traits import Traits
from vkinfer.kernels.base.task import Target


def layers(x, y):
    """Jobs that are alike, and jobs that differ only in a scalar, an offset, an order of operands or a repeat."""
    matmuls = [ops.relu(ops.matmul(x, ops.constant(whole(8, 8, seed=seed))) - y) for seed in range(2)]
    rows = [-ops.slice_axis(x, 0, start, start + 2) for start in range(2)]
    return *matmuls, *rows, x * 2, x * 3, y * 2, x - y, x - x, (x - y) / x, (x - y) / y, x / (x - y)


@pytest.mark.parametrize("half", [False, True])
def test_equivalent_jobs_share_an_encoding_and_no_others_do(monkeypatch, half):
    shared, separate = [], []

    def both(jobs, traits):
        separate.extend(job.kernel.launch(job, traits) for job in jobs)
        shared.extend(launches.launches_of(jobs, traits))
        return shared

    monkeypatch.setattr(plan, "launches_of", both)
    plan_of(layers, whole(4, 8), whole(4, 8), target=Target(Traits(), half=half))
    assert shared == separate
    assert len({id(launch.params) for launch in shared}) == len(shared) - 4  # a matmul, a doubling, two quotients
