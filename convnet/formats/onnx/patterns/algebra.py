"""Gives formulas a normal form, so that they can be compared however an exporter ordered and grouped their steps.

A formula is a sum of products of atoms. An atom is a variable, or a function of other formulas.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_TERMS = 16  # No formula that we look for has more.


class Atom(NamedTuple):
    function: str
    arguments: tuple[Hashable, ...]


Product = frozenset[tuple[Atom, float]]  # It has each atom's exponent.


@dataclass(frozen=True)
class Formula:
    """Holds each product with its coefficient. Its operators raise an ArithmeticError if it grows too long."""

    terms: frozenset[tuple[Product, float]]

    @property
    def number(self) -> float | None:
        """Returns the formula's value if it has no atoms."""
        return None if any(product for product, _ in self.terms) else sum(factor for _, factor in self.terms)

    @property
    def power(self) -> tuple[Atom, float] | None:
        """Returns an atom and an exponent, if the formula is no more than that power."""
        if len(self.terms) == 1:
            ((product, factor),) = self.terms
            return next(iter(product)) if factor == 1 and len(product) == 1 else None
        return None

    def __add__(self, other: "Formula | float") -> "Formula":
        return Formula(_collected([*self.terms, *formula(other).terms]))

    def __mul__(self, other: "Formula | float") -> "Formula":
        pairs = ((a, b) for a in self.terms for b in formula(other).terms)
        return Formula(_collected((_collected([*a[0], *b[0]]), a[1] * b[1]) for a, b in pairs))

    def __sub__(self, other: "Formula | float") -> "Formula":
        return self + formula(other) * -1

    def __truediv__(self, other: "Formula | float") -> "Formula":
        return self * formula(other) ** -1

    def __pow__(self, exponent: float) -> "Formula":
        base, own = self.power or (None, 1)
        if self.number is not None:
            return formula(math.pow(self.number, exponent))
        if base and base.function == "abs" and own == 1 and exponent == 2:
            return base.arguments[0] ** 2  # type: ignore[operator]
        if exponent in (1, 2, 3):
            return self if exponent == 1 else self * self ** (exponent - 1)
        if not base or (own != 1 and exponent % 1):  # The root of x^2 is not x.
            base, own = Atom("group", (self,)), 1
        return Formula(frozenset([(_collected([(base, own * exponent)]), 1.0)]))

    __radd__, __rmul__ = __add__, __mul__


def formula(value: Formula | float) -> Formula:
    return value if isinstance(value, Formula) else Formula(_collected([(frozenset(), float(value))]))


def atom(function: str, *arguments: Hashable) -> Formula:
    return Formula(frozenset([(frozenset([(Atom(function, arguments), 1.0)]), 1.0)]))


def are_close(a: Any, b: Any, tolerance: float) -> bool:
    """Returns whether two formulas, or parts of them, differ only in their numbers, by a relative `tolerance`."""
    if type(a) is not type(b):
        return False
    if isinstance(a, Formula):
        return are_close(a.terms, b.terms, tolerance)
    if isinstance(a, frozenset):
        return len(a) == len(b) and all(any(are_close(own, other, tolerance) for own in a) for other in b)
    if isinstance(a, tuple):
        return len(a) == len(b) and all(are_close(*pair, tolerance) for pair in zip(a, b, strict=True))
    return math.isclose(a, b, rel_tol=tolerance) if isinstance(a, float) else a == b


def _collected(pairs: Iterable[tuple[Any, float]]) -> frozenset[tuple[Any, float]]:
    """Adds up the numbers of equal keys, and drops those that come to 0."""
    sums: dict[Any, float] = defaultdict(float)
    for key, number in pairs:
        sums[key] += number
    if len(sums) > MAX_TERMS:
        raise ArithmeticError("the formula is too long")
    return frozenset((key, number) for key, number in sums.items() if number)
