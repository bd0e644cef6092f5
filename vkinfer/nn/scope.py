"""Gives layers their parameters, running statistics and random numbers while a network is traced."""

from collections.abc import Mapping

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, UINT32, DType
from vkinfer.core.graph import Value, apply, placeholder
from vkinfer.nn.variables import Variable
from vkinfer.ops.randomness import RandomBits

MAX_DRAW = 1 << 24
"""The most random words from one primitive. The compiler cannot split it, and this many fit every device's binding."""


class Scope:
    """The context of one forward pass.

    `slices` holds each variable's slice of the packed vectors. Without it, the pass only collects the variables. `key`
    is the step's random key, two uint32. A pass that has a key is in training mode.
    """

    def __init__(self, dtype: DType, slices: Mapping[str, Value] | None = None, key: Value | None = None) -> None:
        self.dtype = dtype
        self.layer = ""
        """The name of the layer that is being traced."""
        self.parameters: list[Variable] = []
        self.statistics: list[Variable] = []
        self.updates: dict[str, Value] = {}
        """The new values of the running statistics, by name."""
        self._slices = slices
        self._key = key
        self._draws = 0

    @property
    def training(self) -> bool:
        return self._key is not None

    def parameter(self, variable: Variable) -> Value:
        """Return a tensor that the optimiser changes."""
        return self._read(variable, self.parameters, self.dtype)

    def statistic(self, variable: Variable) -> Value:
        """Return a float32 tensor that its layer changes, through `updates`."""
        return self._read(variable, self.statistics, FLOAT32)

    def random_bits(self, like: Value) -> Value:
        """Return a uint32 for each element, which depends only on the key and on the number of earlier draws."""
        assert self._key is not None
        parts = []
        for start in range(0, like.size, MAX_DRAW):
            self._draws += 1
            key, count = self._key ^ ops.constant([self._draws, 0], UINT32), min(like.size - start, MAX_DRAW)
            parts.append(apply(RandomBits(count), [key], UINT32, (count,)))
        return ops.reshape(ops.concat(parts, 0), like.shape)

    def _read(self, variable: Variable, listed: list[Variable], dtype: DType) -> Value:
        listed.append(variable)
        return variable.view(
            placeholder(dtype, (variable.size,)) if self._slices is None else self._slices[variable.name]
        )
