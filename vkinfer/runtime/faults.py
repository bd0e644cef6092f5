"""Turns the stray indices that kernels report into errors.

A run that waits raises at once. One that does not leaves a doubt on its results. Doubts pass to whatever is computed
from those, and reading a tensor settles them, so the error reaches the code that would have got the wrong numbers.
"""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vkinfer.core.errors import IndexingError
from vkinfer.core.traits import ALIGNMENT
from vkinfer.ops.indexing import stray_message

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from vkinfer.compiler.layout import Check
    from vkinfer.gpu import Device, Work
    from vkinfer.kernels.storage import Storage

_WORDS = ALIGNMENT // 4


class Verdict:
    """Whether one run met a stray index."""

    def __init__(self, work: Work, words: memoryview, checks: Sequence[Check]) -> None:
        self.reported = False
        self._work: Work | None = work
        self._words: memoryview | None = words
        self._checks = checks
        self._problem: str | None = None
        self._lock = threading.Lock()

    @property
    def pending(self) -> bool:
        """Whether `problem` may have to wait."""
        work = self._work
        return work is not None and work.pending

    def problem(self) -> str | None:
        """Wait for the run, and describe the first kernel's fault, if there was one."""
        work = self._work
        if work is not None:
            work.wait()
            with self._lock:
                words = self._words
                if words is not None and any(claims := words[::_WORDS]):
                    first = claims.tolist().index(1)
                    _, least, greatest, low, high = words[first * _WORDS :][:5]
                    origin, name = self._checks[first]
                    message = stray_message(name, high << 32 | low & 0xFFFFFFFF, least, greatest)
                    self._problem = f"{origin}: {message}" if origin else message
                self._work = self._words = None
        return self._problem

    def require_clean(self) -> None:
        """Wait for the run, and raise its fault."""
        problem = self.problem()
        if problem is not None:
            self.reported = True
            raise IndexingError(problem)


class FaultRecords:
    """The host memory to which a plan's kernels report, for one run at a time. See shaders/glsl/common/faults.glsl."""

    def __init__(self, device: Device, checks: Mapping[Storage, Check]) -> None:
        buffer = device.allocate_staging(len(checks) * ALIGNMENT, readback=True)
        memory = buffer.mapped
        assert memory is not None
        self.places = {storage: (buffer, number * ALIGNMENT) for number, storage in enumerate(checks)}
        self._words = memory.data.cast("i")  # Far quicker than NumPy for a few words.
        self._claims = self._words[::_WORDS]
        self._checks = list(checks.values())
        self._latest: Verdict | None = None

    def watch(self, work: Work) -> Verdict:
        """Return the verdict on work that is about to be submitted. The run before it is judged first."""
        if self._latest is not None:
            self._latest.problem()
        if any(self._claims):
            np.asarray(self._claims).fill(0)
        self._latest = Verdict(work, self._words, self._checks)
        return self._latest


class Doubt(NamedTuple):
    """A run on which a tensor's contents depend."""

    verdict: Verdict
    lasting: bool
    """False for storage that was written in place. It holds good contents too, so it raises only once."""

    @property
    def stands(self) -> bool:
        """Whether it may still raise."""
        return self.lasting or not self.verdict.reported


def unsettled(doubts: Iterable[Doubt]) -> tuple[Doubt, ...]:
    """Keep the doubts whose runs are in flight, and the first fault of each kind, so that no loop piles them up."""
    kept: dict[Doubt | bool, Doubt] = {}
    for doubt in doubts:
        if doubt.verdict.pending:
            kept[doubt] = doubt
        elif doubt.stands and doubt.verdict.problem() is not None:
            kept.setdefault(doubt.lasting, doubt)
    return tuple(kept.values())


def verify(doubts: Iterable[Doubt]) -> None:
    """Wait for the runs in doubt, and raise the first fault."""
    for doubt in doubts:
        if doubt.stands:
            doubt.verdict.require_clean()
