"""The optimisers. Their formulas are those of `torch.optim`, applied to one float32 vector of all parameters."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np

from vkinfer import ops
from vkinfer.core.dtypes import Array
from vkinfer.core.graph import Value
from vkinfer.nn.settings import Check, Settings, fraction, real


@dataclass(frozen=True)
class Optimizer(Settings):
    """The base of the optimisers of this module."""

    learning_rate: float

    @property
    @abstractmethod
    def _moments(self) -> tuple[str, ...]:
        """The names of the state vectors that the optimiser keeps between steps. They start as zeros."""

    @abstractmethod
    def _factors(self, steps: Array) -> list[Array]:
        """Return the scalars that depend on the learning rate or the step number, for each of `steps` (from one)."""

    @abstractmethod
    def _update(self, weights: Value, g: Value, moments: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        """Return the new weights, and then the new moments."""


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent. Weight decay is added to the gradient."""

    learning_rate: float = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0
    _checks: ClassVar[dict[str, Check]] = {"learning_rate": real, "momentum": fraction, "weight_decay": real}

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _factors(self, steps: Array) -> list[Array]:
        return [np.full(steps.shape, self.learning_rate)]

    def _update(self, weights: Value, g: Value, moments: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        if self.weight_decay:
            g = g + weights * self.weight_decay
        if not self.momentum:
            return [weights - g * factors[0]]
        velocity = moments[0] * self.momentum + g
        return [weights - velocity * factors[0], velocity]


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    learning_rate: float = 0.001
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    _checks: ClassVar[dict[str, Check]] = {
        "learning_rate": real,
        "beta1": fraction,
        "beta2": fraction,
        "epsilon": real,
        "weight_decay": real,
    }

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("mean", "square")

    def _factors(self, steps: Array) -> list[Array]:
        kept = np.full(steps.shape, 1 - self.learning_rate * self.weight_decay)
        return [kept, self.learning_rate / (1 - self.beta1**steps), 1 / np.sqrt(1 - self.beta2**steps)]

    def _update(self, weights: Value, g: Value, moments: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
        kept, rate, correction = factors
        mean = moments[0] * self.beta1 + g * (1 - self.beta1)
        square = moments[1] * self.beta2 + g * g * (1 - self.beta2)
        return [weights * kept - mean * rate / (ops.sqrt(square) * correction + self.epsilon), mean, square]
