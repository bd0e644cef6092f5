"""Where a run stands. All of its randomness follows from that, so no generator's state needs to be saved."""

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
    """The seed, and counts of what is done."""

    seed: int
    epochs: int = 0
    steps: int = 0
    updates: int = 0
    """The steps since the optimiser's moments were zero."""
    samples: int = 0
    """The samples of an unfinished epoch."""
    epoch_size: int = 0
    """How many that epoch has in all."""
    _checks: ClassVar[dict[str, Check]] = dict.fromkeys(
        ("seed", "epochs", "steps", "updates", "samples", "epoch_size"), partial(check_integer, least=0)
    )

    def order(self) -> Array:
        """Shuffle the epoch. NumPy promises the same raw bits in every release, but not the same `permutation`."""
        return np.argsort(np.random.PCG64([self.seed, _ORDER, self.epochs]).random_raw(self.epoch_size), kind="stable")

    def keys(self, count: int) -> Array:
        """Return two uint32 for each of the next steps."""
        return np.random.PCG64([self.seed, _KEYS]).advance(self.steps).random_raw(count).view(UINT32).reshape(count, 2)

    def within(self, epoch_size: int) -> "Position":
        """Go on with an unfinished epoch if it had this size, and else start it again."""
        return self if epoch_size == self.epoch_size > self.samples else replace(self, samples=0, epoch_size=epoch_size)

    def after(self, steps: int, batch_size: int) -> "Position":
        """Count steps, which end at or before the end of the epoch."""
        moved = replace(self, steps=self.steps + steps, updates=self.updates + steps)
        samples = self.samples + steps * batch_size
        if samples < self.epoch_size:
            return replace(moved, samples=samples)
        return replace(moved, epochs=self.epochs + 1, samples=0)
