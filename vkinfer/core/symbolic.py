"""Symbolic sizes, which stay unknown while a graph is traced and planned, so that one plan serves many shapes.

A `SymInt` can be used wherever an int can. It holds an expression in the inputs' sizes, and a hint: its value in the
call that is being traced. A comparison returns the answer for the hint and records a guard, so that the plan is used
only for sizes that give the same answer. Converting it to a real int raises an exception, and the call then gets an
exact plan. Code that ignores symbolic sizes is therefore still correct.

To avoid guards, use `always_equal`, `divides`, `upper_bound` and `lower_bound`, whose answers hold for all sizes. Use
`hint` only for choices that affect speed and not correctness.
"""

from __future__ import annotations

import math
import numbers
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vkinfer.core import polynomials
from vkinfer.core.polynomials import Bounds, Terms

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence


class NotSymbolicError(Exception):
    """A trace cannot go on without exact sizes. The runtime catches it."""


class _Unknown(NamedTuple):
    """An input's size, or a `function` of other sizes that no polynomial can express, such as a quotient."""

    hint: int
    function: Callable[..., int] | None = None
    operands: tuple[Any, ...] = ()


def _terms(x: Any) -> Terms:
    return x.terms if type(x) is SymInt else (((), x),) if x else ()


def _operator(compute: Callable[[Any, Any, ShapeEnv], Any], *, reflected: bool = False) -> Callable[[SymInt, Any], Any]:
    """Make an operator method that caches its results, because the layers of a model repeat the same arithmetic."""

    def method(self: SymInt, other: Any) -> Any:
        if type(other) is not int and type(other) is not SymInt:
            if not isinstance(other, (numbers.Number, np.generic, np.ndarray)):
                return NotImplemented
            other = operator.index(other)  # type: ignore[arg-type]
        result = self.results.get((method, other))
        if result is None:
            a, b = (other, self) if reflected else (self, other)
            if type(other) is SymInt and other.shape_env is not self.shape_env:
                raise NotSymbolicError("sizes of two traces have met")
            result = self.results[method, other] = compute(a, b, self.shape_env)
        return result

    return method


def _add(a: Any, b: Any, shape_env: ShapeEnv) -> Any:
    return shape_env.size(polynomials.collect(_terms(a) + _terms(b)))


def _subtract(a: Any, b: Any, shape_env: ShapeEnv) -> Any:
    return _add(a, -b, shape_env)


def _multiply(a: Any, b: Any, shape_env: ShapeEnv) -> Any:
    return shape_env.size(polynomials.multiply(_terms(a), _terms(b)))


def _floor_divide(a: Any, b: Any, shape_env: ShapeEnv) -> Any:
    if b == 0:
        raise ZeroDivisionError("integer division by zero")
    if b < 0:
        return -a // -b
    if (exact := polynomials.divide(_terms(a), _terms(b))) is not None:
        return shape_env.size(exact)
    if type(b) is not SymInt:
        whole = tuple((monomial, c // b) for monomial, c in a.terms if c % b == 0 or not monomial)
        if any(c for _, c in whole):
            outside = shape_env.size(polynomials.collect(whole))
            return outside + (a - outside * b) // b
        if a.terms[0][1] < 0:
            return -((b - 1 - a) // b)
        if (common := math.gcd(b, *(c for monomial, c in a.terms if monomial))) > 1:
            return shape_env.size(polynomials.collect((m, c // common) for m, c in a.terms)) // (b // common)
    return shape_env.applied(operator.floordiv, a, b)


def _remainder(a: Any, b: Any, shape_env: ShapeEnv) -> Any:
    if b <= 0:
        return a - a // b * b
    if type(b) is not SymInt:
        a = shape_env.size(polynomials.collect((monomial, c) for monomial, c in a.terms if c % b))
        if type(a) is not SymInt:
            return a % b
    if polynomials.divide(_terms(a), _terms(b)) is not None:
        return 0
    return a if lower_bound(a) >= 0 and upper_bound(a - b) < 0 else shape_env.applied(operator.mod, a, b)


def _at_least(a: Any, b: Any, shape_env: ShapeEnv) -> bool:
    excess = a - b
    holds = hint(excess) >= 0
    shape_env.add_guard(excess if holds else -1 - excess, ">=")
    return holds


def _less(a: Any, b: Any, shape_env: ShapeEnv) -> bool:
    return not _at_least(a, b, shape_env)


def _equal(a: Any, b: Any, shape_env: ShapeEnv) -> bool:
    holds = hint(a) == hint(b)
    shape_env.add_guard(a - b, "==" if holds else "!=")
    return holds


class SymInt:
    """A symbolic size: a polynomial in the unknowns of a `ShapeEnv`. Type annotations call it an int."""

    __slots__ = ("hint", "results", "shape_env", "terms")
    __array_ufunc__ = None

    def __init__(self, shape_env: ShapeEnv, terms: Terms, value: int) -> None:
        self.shape_env = shape_env
        self.terms = terms
        self.hint = value
        self.results: dict[Any, Any] = {}

    __add__ = __radd__ = _operator(_add)
    __mul__ = __rmul__ = _operator(_multiply)
    __sub__, __rsub__ = _operator(_subtract), _operator(_subtract, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(_floor_divide), _operator(_floor_divide, reflected=True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, reflected=True)
    __ge__, __le__ = _operator(_at_least), _operator(_at_least, reflected=True)
    __lt__, __gt__ = _operator(_less), _operator(_less, reflected=True)
    __eq__ = _operator(_equal)
    __hash__ = object.__hash__  # A ShapeEnv has one object for each polynomial.

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        low, high = self.shape_env.bounds(self)
        if low != high:
            raise NotSymbolicError("an exact size is needed")
        return low

    def __repr__(self) -> str:
        return f"~{self.hint}"


class ShapeEnv:
    """The symbolic sizes of one trace, and the guards on them under which its plan is valid."""

    def __init__(self) -> None:
        self.guards: dict[tuple[SymInt, str], None] = {}
        """Each guard is a size and its relation to zero. A guard that just bounds a variable narrows its range
        instead."""
        self._unknowns: list[_Unknown] = []
        self._bounds: list[Bounds] = []
        self._sizes: dict[Terms, SymInt] = {}
        self._applied: dict[tuple[Any, ...], Any] = {}
        self._known_bounds: dict[SymInt, Bounds] = {}

    def variable(self, value: int, low: int, high: int) -> Any:
        """Return a new unknown that lies between `low` and `high`, and is `value` in this trace."""
        return self._add_unknown(_Unknown(value), (low, high))

    def applied(self, function: Callable[..., int], *operands: Any) -> Any:
        """Return an unknown for `function(*operands)`: a quotient, a remainder, or any unsigned 32-bit result."""
        key = (function, *operands)
        if key not in self._applied:
            unknown = _Unknown(function(*map(hint, operands)), function, operands)
            low, high = self._bounds_of(unknown)
            self._applied[key] = low if low == high else self._add_unknown(unknown, (low, high))
        return self._applied[key]

    def size(self, terms: Terms) -> Any:
        """Return a polynomial as a size, or as an int if it is constant."""
        if not terms or not terms[0][0]:
            return terms[0][1] if terms else 0
        if terms not in self._sizes:
            value = sum(c * math.prod(self._unknowns[unknown].hint for unknown in monomial) for monomial, c in terms)
            self._sizes[terms] = SymInt(self, terms, value)
        return self._sizes[terms]

    def bounds(self, size: SymInt) -> Bounds:
        """Return a lower and an upper bound that hold for the size in every call that the plan accepts."""
        known = self._known_bounds.get(size)
        if known is None:
            known = self._known_bounds[size] = polynomials.bounds(size.terms, self._bounds)
        return known

    def add_guard(self, size: Any, relation: str) -> None:
        """Add the guard `size <relation> 0`, which must hold in the traced call. `relation` is ">=", "==" or "!="."""
        low, high = lower_bound(size), upper_bound(size)
        if {">=": low >= 0, "==": low == high, "!=": low > 0 or high < 0}[relation]:
            return
        (monomial, factor), *rest = size.terms
        is_limit = len(monomial) == 1 and not any(m for m, _ in rest) and self._is_input(monomial[0])
        if relation == "!=" and 0 in (low, high):
            self.add_guard(size - 1 if low == 0 else -1 - size, ">=")
        elif relation == "==" and is_limit:
            self.add_guard(size, ">=")
            self.add_guard(-size, ">=")
        elif relation == ">=" and is_limit:
            (low, high), offset = self._bounds[monomial[0]], sum(c for _, c in rest)
            self._narrow(monomial[0], (-(offset // factor), high) if factor > 0 else (low, offset // -factor))
        else:
            self.guards[size, relation] = None

    def tighten(self) -> bool:
        """Move each variable's upper bound halfway to its hint. Return whether any bound changed."""
        loose = [
            n for n, unknown in enumerate(self._unknowns) if self._is_input(n) and self._bounds[n][1] > unknown.hint
        ]
        for number in loose:
            low, high = self._bounds[number]
            self._narrow(number, (low, (high + self._unknowns[number].hint) // 2))
        return bool(loose)

    def evaluator(self, sizes: Iterable[Any]) -> Callable[..., Sequence[int] | None]:
        """Return a function from the variables' values to those of `sizes`. It returns None if a guard fails."""
        inputs = [number for number in range(len(self._unknowns)) if self._is_input(number)]
        ranges = [f"{self._bounds[number][0]} <= x{number} <= {self._bounds[number][1]}" for number in inputs]
        lines = [f"def evaluate({', '.join(f'x{number}' for number in inputs)}):"]
        lines.append(f" if not ({' and '.join(ranges)}): return None")
        # A guard is checked as early as possible, since later functions may be defined only where it holds.
        checks: dict[int, list[str]] = {}
        for size, relation in self.guards:
            last = max(unknown for monomial, _ in size.terms for unknown in monomial)
            checks.setdefault(last, []).append(f" if not {_source(size)} {relation} 0: return None")
        names: dict[str, Any] = {}
        for number, (_, function, operands) in enumerate(self._unknowns):
            if function is not None:
                names[f"f{number}"] = function
                if function in (operator.floordiv, operator.mod) and lower_bound(operands[1]) <= 0:
                    lines.append(f" if {_source(operands[1])} <= 0: return None")
                lines.append(f" x{number} = f{number}({', '.join(map(_source, operands))})")
            lines += checks.get(number, ())
        lines.append(f" return [{', '.join(map(_source, sizes))}]")
        # The function is compiled because it runs in every call. Interpreting it would take longer than the GPU's work.
        exec("\n".join(lines), names)
        return names["evaluate"]  # type: ignore[no-any-return]

    def _is_input(self, number: int) -> bool:
        return self._unknowns[number].function is None

    def _add_unknown(self, unknown: _Unknown, bounds: Bounds) -> Any:
        self._unknowns.append(unknown)
        self._bounds.append(bounds)
        return self.size((((len(self._unknowns) - 1,), 1),))

    def _bounds_of(self, unknown: _Unknown) -> Bounds:
        if unknown.function is operator.floordiv:
            a, b = unknown.operands
            corners = [
                x // max(y, 1) for x in (lower_bound(a), upper_bound(a)) for y in (lower_bound(b), upper_bound(b))
            ]
            return min(corners), max(corners)
        return 0, (upper_bound(unknown.operands[1]) if unknown.function is operator.mod else 1 << 32) - 1

    def _narrow(self, number: int, bounds: Bounds) -> None:
        self._bounds[number] = bounds
        self._known_bounds.clear()
        for later in range(number + 1, len(self._unknowns)):
            if not self._is_input(later):
                self._bounds[later] = self._bounds_of(self._unknowns[later])


def _source(x: Any) -> str:
    return polynomials.source(_terms(x))


def is_symbolic(x: object) -> bool:
    """Tell whether `x` is a symbolic size."""
    return type(x) is SymInt


def as_symint(x: Any) -> int:
    """Like `int`, but a `SymInt` is returned unchanged."""
    return x if type(x) is SymInt else int(x)  # type: ignore[return-value]


def hint(x: Any) -> int:
    """Return the value in the call that is being traced."""
    return x.hint if type(x) is SymInt else x


def lower_bound(x: Any) -> int:
    """Return a number that `x` is never below."""
    return x.shape_env.bounds(x)[0] if type(x) is SymInt else x


def upper_bound(x: Any) -> int:
    """Return a number that `x` is never above."""
    return x.shape_env.bounds(x)[1] if type(x) is SymInt else x


def always_equal(a: Any, b: Any) -> bool:
    """Tell whether two sizes are equal in every call."""
    return a is b if type(a) is SymInt or type(b) is SymInt else a == b


def divides(factor: int, x: int) -> bool:
    """Tell whether `x` is always a multiple of `factor`."""
    return always_equal(x % factor, 0)


def derived_size(function: Callable[[int], int], x: Any) -> int:
    """Apply an arbitrary function, whose results must fit 32 unsigned bits, to a size that may be symbolic."""
    return x.shape_env.applied(function, x) if type(x) is SymInt else function(x)
