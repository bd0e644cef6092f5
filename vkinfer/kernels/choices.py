"""The ways to run each problem that can be tuned, for the tuner and for checking what it remembers."""

from collections.abc import Hashable, Sequence

from vkinfer.core.traits import Traits
from vkinfer.kernels import attention, tiling

TUNED_SHADERS = ("matmul_units", "matmul_registers", "attention_units", "attention_registers")


def options(problem: Hashable, traits: Traits) -> Sequence[Hashable]:
    """List the options that fit the device, the most promising first."""
    if isinstance(problem, tiling.Problem):
        return sorted(tiling.candidates(problem, traits), key=lambda tiles: tiling.estimate(problem, tiles, traits))
    if isinstance(problem, attention.AttentionProblem):
        return attention.candidates(problem, traits)
    return ()
