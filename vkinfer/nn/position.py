"""The progress of training. All randomness is derived from it, so checkpoints need no generator state."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from vkinfer.core.arguments import check_integer
from vkinfer.core.dtypes import UINT32, Array
from vkinfer.nn.settings import Check, Settings

_ORDER, _KEYS = 1, 2


@dataclass(frozen=True)
class Position(Settings):
    """The seed, and the numbers of finished epochs and steps."""

    seed: int
    epochs: int = 0
    steps: int = 0
    updates: int = 0
    """The number of steps since the optimiser's moments were last zero, for Adam's bias correction."""
    samples: int = 0
    """The number of samples already used in an unfinished epoch."""
    epoch_size: int = 0
    """The total number of samples in that epoch."""
    _checks: ClassVar[dict[str, Check]] = dict.fromkeys(
        ("seed", "epochs", "steps", "updates", "samples", "epoch_size"), partial(check_integer, least=0)
    )

    def order(self) -> Array:
        """Return the epoch's shuffled order. NumPy keeps raw bits stable across releases, but not `permutation`."""
        return np.argsort(np.random.PCG64([self.seed, _ORDER, self.epochs]).random_raw(self.epoch_size), kind="stable")

    def keys(self, count: int) -> Array:
        """Return the random key, two uint32, for each of the next `count` steps."""
        return np.random.PCG64([self.seed, _KEYS]).advance(self.steps).random_raw(count).view(UINT32).reshape(count, 2)

    def within(self, epoch_size: int) -> "Position":
        """Return the position to train from: resume an unfinished epoch if it has this size, or else restart it."""
        return self if epoch_size == self.epoch_size > self.samples else replace(self, samples=0, epoch_size=epoch_size)

    def after(self, steps: int, batch_size: int) -> "Position":
        """Return the position after more steps, which must not run past the end of the epoch."""
        moved = replace(self, steps=self.steps + steps, updates=self.updates + steps)
        samples = self.samples + steps * batch_size
        if samples < self.epoch_size:
            return replace(moved, samples=samples)
        return replace(moved, epochs=self.epochs + 1, samples=0)
