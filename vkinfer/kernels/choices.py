"""The ways to run each problem that can be tuned, for the tuner and for checking what it remembers."""

from collections.abc import Hashable, Sequence

from vkinfer.core.traits import Traits
from vkinfer.kernels import blocking, sweeps, tiling


def options(problem: Hashable, traits: Traits) -> Sequence[Hashable]:
    """List the options that fit the device, the most promising first."""
    if isinstance(problem, tiling.Problem):
        return tiling.options(problem, traits)
    if isinstance(problem, blocking.AttentionProblem):
        return blocking.options(problem, traits)
    if isinstance(problem, sweeps.VectorProblem):
        return sweeps.options(problem, traits)
    return ()
