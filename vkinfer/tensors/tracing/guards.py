"""Checks that the Python values under a trace are as they were, and finds the tensors that are there today."""

from __future__ import annotations

import datetime
import decimal
import fractions
import mmap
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
"""What an unbound name or an empty slot holds."""

_BASIC = frozenset([type(None), bool, int, float, complex, str, bytes, range, type(...)])
_IMMUTABLE = (
    *(np.number, np.bool_, np.character, np.dtype, decimal.Decimal, fractions.Fraction, pathlib.PurePath),
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64),
)
_INEXACT = (float, complex, np.generic, decimal.Decimal)


def is_plain(value: Any) -> bool:
    """Say whether a value cannot change, and leads to nothing that can."""
    kind = type(value)
    if kind in _BASIC or issubclass(kind, _IMMUTABLE):
        return True
    if kind is slice:
        return is_plain((value.start, value.stop, value.step))
    if issubclass(kind, np.generic):  # The scalars of ml_dtypes have no other base.
        return kind is not np.void
    return kind in (tuple, frozenset) and all(map(is_plain, value))


def same_value(value: Any, old: Any) -> bool:
    """Equal numbers can differ in type or in the sign of zero, and NaN equals nothing."""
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


def tensor_kind(tensor: Tensor) -> tuple[Any, ...]:
    """Return what a trace knows of a tensor. The last part tells one with contents from a disposed or traced one."""
    return tensor._shape, tensor._dtype, type(tensor._held)


def same_tensor(value: Any, kind: tuple[Any, ...]) -> bool:
    return isinstance(value, Tensor) and (value._shape, value._dtype, type(value._held)) == kind


def same_array(value: Any, kind: tuple[Any, ...]) -> bool:
    return type(value) is kind[0] and value.shape == kind[1] and value.dtype == kind[2]


def is_read_only(array: Any) -> bool:
    """Say whether an array is read-only, and so is all that it is a view of."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    return array is None or (isinstance(array, bytes | mmap.mmap) and memoryview(array).readonly)


def same_read_only(value: Any, reference: Callable[[], Any]) -> bool:
    return value is not None and value is reference() and not value.flags.writeable


def same_function(value: Any, kind: tuple[Any, ...]) -> bool:
    """A `lambda` that is evaluated again is the same function. Its closure has guards of its own."""
    return type(value) is FunctionType and value.__code__ is kind[0] and value.__globals__ is kind[1]


def never(value: Any, old: Any) -> bool:
    """Accept only the very same object, which `Guards.check` tries first."""
    return False


def always(value: Any, old: Any) -> bool:
    return True


class Contents:
    """A copy of an array's bytes."""

    _latest: ClassVar[weakref.WeakValueDictionary[int, Contents]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.bytes = bytearray(array.nbytes)
        np.ndarray(array.shape, array.dtype, self.bytes)[...] = array

    @classmethod
    def of(cls, array: Array) -> Contents:
        """Return a copy, which all traces share for as long as the array stays the same."""
        contents = cls._latest.get(id(array))
        if contents is None or not contents.match(array):
            contents = cls._latest[id(array)] = cls(array)
        return contents

    def match(self, array: Any) -> bool:
        """A bytearray compares itself with any buffer by `memcmp`, without a copy."""
        return self.bytes.__eq__(np.ascontiguousarray(array)) is True


@dataclass(frozen=True)
class Guards:
    """All that a trace takes for granted. It keeps no tensor, array or instance alive."""

    fixed: list[Any]
    """The values before a check: namespaces that are the same in each call, and None where a guard fills one in."""
    guards: Sequence[tuple[int, Callable[[Any, Any], Any], int, Any, Callable[[Any, Any], bool], Any]]
    """A place, how to read it from its owner's place by a key, and a test of the value with what that expects."""
    distinct: Sequence[int]
    """The places of tensors and of objects that can change. No two held the same one."""
    aliases: Sequence[tuple[int, int]]
    """Further places of those, each with the first."""
    contents: Sequence[tuple[int, Contents]]
    """The arrays that are constants of the trace."""

    def check(self, roots: Sequence[Any]) -> list[Any] | None:
        """Return today's value for each place, or None if the trace does not apply."""
        values = self.fixed.copy()
        values[: len(roots)] = roots
        try:
            for place, read, owner, key, test, expected in self.guards:
                value = values[place] = read(values[owner], key)
                if value is not expected and not test(value, expected):
                    return None
        except (AttributeError, LookupError):
            return None
        if len(self.distinct) > 1 and len({id(values[place]) for place in self.distinct}) < len(self.distinct):
            return None
        for place, first in self.aliases:
            if values[place] is not values[first]:
                return None
        for place, contents in self.contents:
            if not contents.match(values[place]):
                return None
        return values
