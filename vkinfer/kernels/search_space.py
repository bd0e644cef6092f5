"""The options for each problem that can be autotuned. The tuning cache also checks its entries against them."""

from collections.abc import Hashable, Sequence

from vkinfer.core.traits import Traits
from vkinfer.kernels.attention import flash_tiling
from vkinfer.kernels.matmul import gemv_configs, tiling
from vkinfer.kernels.matmul.problem import MatMulProblem


def options(problem: Hashable, traits: Traits) -> Sequence[Hashable]:
    """List the options that fit the device, in order of estimated time."""
    if isinstance(problem, MatMulProblem):
        return tiling.options(problem, traits)
    if isinstance(problem, flash_tiling.AttentionProblem):
        return flash_tiling.options(problem, traits)
    if isinstance(problem, gemv_configs.GemvProblem):
        return gemv_configs.options(problem, traits)
    return ()
