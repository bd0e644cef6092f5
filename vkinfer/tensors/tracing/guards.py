"""Guards: checks that the Python values that a trace depends on are unchanged. They also fetch the call's tensors."""

from __future__ import annotations

import datetime
import decimal
import fractions
import operator
import pathlib
import weakref
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from vkinfer.tensors.array import Tensor

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from vkinfer.core.dtypes import Array

MISSING = object()
"""Stands for the value of an unbound name, an empty closure cell or an empty slot."""

_BASIC = frozenset([type(None), bool, int, float, complex, str, bytes, range, type(...)])
_IMMUTABLE = (
    *(np.number, np.bool_, np.character, np.dtype, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64),
)
_INEXACT = (float, complex, np.generic, decimal.Decimal)


def is_plain(value: Any) -> bool:
    """Say whether a value is plain: immutable, and made only of immutable values."""
    kind = type(value)
    if kind in _BASIC or issubclass(kind, _IMMUTABLE):
        return True
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    if issubclass(kind, np.generic):  # The scalars of ml_dtypes have no other base.
        return kind is not np.void
    return kind in (tuple, frozenset) and all(map(is_plain, value))


def same_value(value: Any, old: Any) -> bool:
    """Compare more strictly than `==`: the type and the sign of zero count, and NaN equals NaN."""
    kind = type(old)
    if type(value) is not kind:
        return False
    if kind is tuple:
        return len(value) == len(old) and (all(map(operator.is_, value, old)) or all(map(same_value, value, old)))
    if isinstance(old, _INEXACT):
        return bool(old and value == old) or repr(value) == repr(old)
    return bool(value == old)


def same_type(value: Any, kind: type) -> bool:
    return type(value) is kind


def tensor_signature(tensor: Tensor) -> tuple[Any, ...]:
    """Return what a trace assumes of a tensor: its shape, its dtype, and whether it is live, disposed or traced."""
    return tensor._shape, tensor._dtype, type(tensor._held)


def same_tensor(value: Any, kind: tuple[Any, ...]) -> bool:
    return isinstance(value, Tensor) and (value._shape, value._dtype, type(value._held)) == kind


def same_array(value: Any, kind: tuple[Any, ...]) -> bool:
    return type(value) is kind[0] and value.shape == kind[1] and value.dtype == kind[2]


def same_function(value: Any, kind: tuple[Any, ...]) -> bool:
    """Compare code and globals, so that a `lambda` that is evaluated again passes. Its closure has its own guards."""
    return type(value) is FunctionType and value.__code__ is kind[0] and value.__globals__ is kind[1]


def identity_only(value: Any, old: Any) -> bool:
    """Reject every value. `Guards.check` tests identity first, so only the very same object passes the guard."""
    return False


def any_value(value: Any, old: Any) -> bool:
    return True


class ArraySnapshot:
    """A copy of an array's bytes, for noticing that the array has been written to."""

    _latest: ClassVar[weakref.WeakValueDictionary[int, ArraySnapshot]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.bytes = bytearray(array.nbytes)
        np.ndarray(array.shape, array.dtype, self.bytes)[...] = array

    @classmethod
    def of(cls, array: Array) -> ArraySnapshot:
        """Return a snapshot. All traces share one snapshot for as long as the array stays the same."""
        snapshot = cls._latest.get(id(array))
        if snapshot is None or not snapshot.match(array):
            snapshot = cls._latest[id(array)] = cls(array)
        return snapshot

    def match(self, array: Any) -> bool:
        """Say whether an array has these bytes. A bytearray compares with any buffer by `memcmp`, without a copy."""
        return self.bytes.__eq__(np.ascontiguousarray(array)) is True


@dataclass(frozen=True)
class Guards:
    """Everything that a trace assumes. Sources are given by index, so no tensor, array or instance is kept alive."""

    fixed: list[Any]
    """The value of each source before a check: a namespace that is the same in each call, or else None."""
    guards: Sequence[tuple[int, Callable[[Any, Any], Any], int, Any, Callable[[Any, Any], bool], Any]]
    """For each source: its index, its read function, its owner's index, its key, a test and the expected value."""
    distinct: Sequence[int]
    """The sources of tensors and mutable objects. They must all hold different objects, as they did in the trace."""
    aliases: Sequence[tuple[int, int]]
    """Pairs of sources that must hold the same object. The second of a pair is the one that was found first."""
    snapshots: Sequence[tuple[int, ArraySnapshot]]
    """The sources of the arrays that are constants of the trace, with their contents at the time."""
    of_libraries: Guards | None = None
    """The guards on what the functions of installed packages read. They take no roots."""

    def check(self, roots: Sequence[Any]) -> list[Any] | None:
        """Return the current value of each source, or None if a guard fails."""
        values = self.fixed.copy()
        values[: len(roots)] = roots
        try:
            for index, read, owner, key, test, expected in self.guards:
                value = values[index] = read(values[owner], key)
                if value is not expected and not test(value, expected):
                    return None
        except (AttributeError, LookupError):
            return None
        if len(self.distinct) > 1 and len({id(values[index]) for index in self.distinct}) < len(self.distinct):
            return None
        for index, first in self.aliases:
            if values[index] is not values[first]:
                return None
        for index, snapshot in self.snapshots:
            if not snapshot.match(values[index]):
                return None
        if self.of_libraries is not None and self.of_libraries.check(()) is None:
            return None
        return values
