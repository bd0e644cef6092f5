"""What a layer may ask for while a network is traced."""

from collections.abc import Mapping

from vkinfer import ops
from vkinfer.core.dtypes import FLOAT32, UINT32, DType
from vkinfer.core.graph import Value, apply, placeholder
from vkinfer.nn.variables import Variable
from vkinfer.ops.randomness import RandomBits


class Scope:
    """One pass through a network. `runs` holds each variable's elements; without it, the pass only lists them.

    A pass that has a `key`, two uint32 that differ from step to step, is one of training.
    """

    def __init__(self, dtype: DType, runs: Mapping[str, Value] | None = None, key: Value | None = None) -> None:
        self.dtype = dtype
        self.layer = ""
        """The name of the layer that is being traced."""
        self.parameters: list[Variable] = []
        self.statistics: list[Variable] = []
        self.updates: dict[str, Value] = {}
        """The statistics' next contents."""
        self._runs = runs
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
        self._draws += 1
        key = self._key ^ ops.constant([self._draws, 0], UINT32)
        return ops.reshape(apply(RandomBits(like.size), [key], UINT32, (like.size,)), like.shape)

    def _read(self, variable: Variable, listed: list[Variable], dtype: DType) -> Value:
        listed.append(variable)
        return variable.view(placeholder(dtype, (variable.size,)) if self._runs is None else self._runs[variable.name])
