"""Empties the branches of a SPIR-V module that its constants rule out.

A driver removes them too, but may first count them when it decides what to inline and to unroll. A loop that stays
rolled keeps its arrays in memory, so an option that a launch does not use could make it several times slower.

This relies on glslang's order of blocks: a selection's first arm, its second arm, and then its merge block.
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_DECORATE, _RELAXED_PRECISION, _NO_CONTRACTION = 71, 0, 42
_AND, _PHI, _SELECTION_MERGE, _LABEL, _BRANCH, _BRANCH_CONDITIONAL = 167, 245, 247, 248, 249, 250
_WATCHED = frozenset([_DECORATE, _AND, _PHI, _SELECTION_MERGE, _LABEL])


class _Selection(NamedTuple):
    conditions: Sequence[int]
    """The ids of all that must be true for the first arm to run."""
    first: int
    second: int
    merge: int
    """The three above are labels. Without an `else`, the last two are the same."""


class Branches:
    """The selections of a module whose conditions involve any of the `constants`, which are result ids."""

    def __init__(self, words: Sequence[int], start: int, constants: Mapping[int, int]) -> None:
        self._labels: dict[int, int] = {}
        self._decorated: list[tuple[int, int]] = []
        """The offset of each instruction whose result is decorated, and that of its decoration."""
        decorations: dict[int, list[int]] = {}
        factors: dict[int, Sequence[int]] = {}
        found: dict[int, _Selection] = {}
        label, after, last = 0, start, len(words) - 2
        while after < last:
            at, opcode = after, words[after] & 0xFFFF
            after += words[at] >> 16
            if words[at + 2] in decorations and label and after - at > 3:
                self._decorated += [(at, decoration) for decoration in decorations.pop(words[at + 2])]
            if opcode not in _WATCHED:
                continue
            if opcode == _LABEL:
                label = words[at + 1]
                self._labels[label] = at
            elif opcode == _DECORATE and words[at + 2] in (_RELAXED_PRECISION, _NO_CONTRACTION):
                decorations.setdefault(words[at + 1], []).append(at)
            elif opcode == _SELECTION_MERGE and words[after] & 0xFFFF == _BRANCH_CONDITIONAL:
                merge, (condition, first, second) = words[at + 1], words[after + 1 : after + 4]
                found[merge] = _Selection(factors.get(condition, [condition]), first, second, merge)
            elif opcode in (_AND, _PHI):
                left, right = words[at + 3], words[at + (4 if opcode == _AND else 5)]
                # A phi ends `&&` or `||`, and names the arm's last block, which must therefore stay.
                before = found.pop(label, None) if opcode == _PHI else None
                if opcode == _AND or (before and before.conditions == factors.get(left, [left])):
                    factors[words[at + 2]] = [*factors.get(left, [left]), *factors.get(right, [right])]
        self._selections = [each for each in found.values() if any(x in constants for x in each.conditions)]

    def edits(self, values: Mapping[int, int]) -> list[tuple[int, int, Sequence[int]]]:
        """List in order the ranges of words to replace for these values of the constants, with what replaces them."""
        arms = []
        for conditions, first, second, merge in self._selections:
            known = [values.get(condition) for condition in conditions]
            if 0 in known:
                arms.append((self._labels[first] + 2, self._labels[second], merge))
            elif None not in known and second != merge:
                arms.append((self._labels[second] + 2, self._labels[merge], merge))
        outermost: list[tuple[int, int, Sequence[int]]] = []
        for start, stop, merge in sorted(arms):
            if not outermost or start >= outermost[-1][1]:
                outermost.append((start, stop, [2 << 16 | _BRANCH, merge]))
        starts = [start for start, _, _ in outermost]
        inside = ((at, decoration, bisect(starts, at) - 1) for at, decoration in self._decorated)
        orphans = sorted(decoration for at, decoration, arm in inside if arm >= 0 and at < outermost[arm][1])
        return [*((decoration, decoration + 3, ()) for decoration in orphans), *outermost]
