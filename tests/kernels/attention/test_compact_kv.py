"""Compacting a padded KV cache."""

import numpy as np
import pytest

from tests.support.graphs import check, make_engine, whole
from vkinfer import ops
from vkinfer.core.dtypes import FLOAT16, FLOAT32
from vkinfer.ops.kv_cache import compact_kv


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16])
def test_compaction_closes_each_sequences_gap(engine, dtype):
    x, starts = whole(5, 2, 9, 8, dtype=dtype, low=1), np.array([5, 4, 0, -3, 99], np.int32)
    (result,) = check(engine, lambda x, starts: compact_kv(x, 5, starts), x, starts)
    np.testing.assert_array_equal(result[1], np.concatenate([x[1, :, :4], x[1, :, 5:], 0 * x[1, :, :1]], 1))


def test_compaction_clears_long_padding(engine):
    (result,) = check(engine, lambda x, starts: compact_kv(x, 70, starts), whole(2, 2, 72, 8, low=1), np.int32([3, 70]))
    assert result.any(3).sum(2).tolist() == [[5, 5], [72, 72]]


def test_compaction_leaves_its_operand_to_later_readers(device):
    def both(past, new, starts):
        joined = ops.concat([past, new], 2)
        return compact_kv(joined, 5, starts), ops.reduce("add", joined * joined, [3])

    check(make_engine(device), both, whole(2, 2, 5, 8), whole(2, 2, 3, 8), np.array([5, 1], np.int32))
