"""The options for each problem that can be autotuned. The tuning cache also checks its entries against them."""

from collections.abc import Hashable, Sequence
from typing import Any

from vkinfer.core.traits import Traits
from vkinfer.kernels.attention import flash_tiling
from vkinfer.kernels.base.costs import tiled_costs
from vkinfer.kernels.matmul import gemv, gemv_configs, tiling
from vkinfer.kernels.matmul.problem import MatMulProblem

_SIZES = frozenset(
    {"batches", "rows", "columns", "size_k", "taps", "patches", "images", "height", "width"}
    | {"queries", "keys", "window", "splits"}
)
"""The fields of problems and options that shaders take as parameters, and that hardly change the compiled code."""


def tunable_shaders() -> set[str]:
    """Name the shaders that have options."""
    return {*tiled_costs(Traits()), gemv.SHADER, gemv.COOPMAT_SHADER}


def options(problem: Hashable, traits: Traits) -> Sequence[Hashable]:
    """List the options that fit the device, in order of estimated time."""
    if isinstance(problem, MatMulProblem):
        return tiling.options(problem, traits)
    if isinstance(problem, flash_tiling.AttentionProblem):
        return flash_tiling.options(problem, traits)
    if isinstance(problem, gemv_configs.GemvProblem):
        return gemv_configs.options(problem, traits)
    return ()


def code_key(problem: Hashable, option: Hashable) -> str:
    """Return text that is the same for all problems and options whose kernels differ only in sizes and epilogues."""
    sizes = _SIZES - {"rows"} if isinstance(problem, gemv_configs.GemvProblem) else _SIZES
    parts = ({name: value for name, value in vars(part).items() if name not in sizes} for part in (problem, option))
    return " ".join(map(repr, parts))


def thread_registers(problem: Hashable, option: Any, traits: Traits) -> float:
    """Estimate the registers that a thread needs. That serves to compare the options of one problem."""
    if isinstance(problem, gemv_configs.GemvProblem):
        return float(option.registers(problem))
    workload = option.workload(problem, traits)
    return float(workload.registers / workload.threads)
