"""Polynomials with integer coefficients, in one canonical form. Unknowns are numbered."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeAlias

Monomial: TypeAlias = tuple[int, ...]
"""Unknowns in ascending order, each as often as its power. The constant term has none."""
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]
"""Monomials with their coefficients, none of them zero, from the leading term down."""
Bounds: TypeAlias = tuple[int, int]


def collect(terms: Iterable[tuple[Monomial, int]]) -> Terms:
    """Return the sum of any terms, in canonical form."""
    sums: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        sums[monomial] += coefficient
    return tuple(sorted((term for term in sums.items() if term[1]), key=lambda term: (-len(term[0]), term[0])))


def multiply(a: Terms, b: Terms) -> Terms:
    """Return the product."""
    return collect((tuple(sorted(m + n)), c * d) for m, c in a for n, d in b)


def divide(a: Terms, b: Terms) -> Terms | None:
    """Return the quotient if `b`, which is not zero, leaves no remainder."""
    leading, factor = b[0]
    quotient = []
    while a:
        monomial, coefficient = a[0]
        if coefficient % factor or Counter(leading) - Counter(monomial):
            return None
        rest = tuple(sorted((Counter(monomial) - Counter(leading)).elements()))
        quotient.append((rest, coefficient // factor))
        a = collect(a + multiply(((rest, -coefficient // factor),), b))
    return collect(quotient)


def bounds(terms: Terms, unknowns: Sequence[Bounds]) -> Bounds:
    """Return a lower and an upper bound on the value, given the bounds of each unknown."""
    least = greatest = 0
    for monomial, coefficient in terms:
        low = high = coefficient
        for unknown in monomial:
            corners = [a * b for a in (low, high) for b in unknowns[unknown]]
            low, high = min(corners), max(corners)
        least, greatest = least + low, greatest + high
    return least, greatest


def source(terms: Terms) -> str:
    """Return a Python expression in which unknown 0 is `x0`, and so on."""
    products = ("*".join([str(c)] * (c != 1 or not m) + [f"x{unknown}" for unknown in m]) for m, c in terms)
    return " + ".join(products) or "0"
