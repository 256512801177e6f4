"""Arithmetic on truncated Taylor polynomials in several variables.

A loop that carries one of these finds every partial derivative in one pass, and computes
each mixed derivative once, where nested differentiation would repeat it.
"""

from dataclasses import dataclass
from itertools import product

from jax import Array

Powers = tuple[int, ...]
Coefficient = Array | float
Series = dict[Powers, Coefficient]


def monomials(variables: int, order: int) -> list[Powers]:
    """The powers of every term up to this order, lowest degree first."""
    every = product(range(order + 1), repeat=variables)
    return sorted((powers for powers in every if sum(powers) <= order), key=sum)


@dataclass(frozen=True)
class Taylor:
    terms: Series  # always holds the constant term; an absent term is zero
    order: int

    @property
    def constant(self) -> Powers:
        return min(self.terms)

    def __add__(self, other: "Taylor | Coefficient") -> "Taylor":
        terms = dict(self.terms)
        added = other.terms if isinstance(other, Taylor) else {self.constant: other}
        for powers, value in added.items():
            terms[powers] = terms[powers] + value if powers in terms else value
        return Taylor(terms, self.order)

    def __sub__(self, other: "Taylor | Coefficient") -> "Taylor":
        return self + other * -1

    def __mul__(self, other: "Taylor | Coefficient") -> "Taylor":
        if not isinstance(other, Taylor):
            return Taylor({powers: v * other for powers, v in self.terms.items()}, self.order)
        terms: Series = {}
        for (left, u), (right, v) in product(self.terms.items(), other.terms.items()):
            powers = tuple(i + j for i, j in zip(left, right, strict=True))
            if sum(powers) <= self.order:
                terms[powers] = terms[powers] + u * v if powers in terms else u * v
        return Taylor(terms, self.order)

    def __truediv__(self, other: "Taylor") -> "Taylor":
        inverse = 1 / other.terms[self.constant]
        quotient: Series = {}
        for powers in monomials(len(self.constant), self.order):
            parts = [self.terms[powers]] if powers in self.terms else []
            for known, value in quotient.items():
                rest = tuple(i - j for i, j in zip(powers, known, strict=True))
                if rest in other.terms:
                    parts.append(-value * other.terms[rest])
            if parts:
                quotient[powers] = sum(parts[1:], parts[0]) * inverse
        return Taylor(quotient, self.order)


def raised(powers: Powers, variable: int) -> Powers:
    return tuple(power + (i == variable) for i, power in enumerate(powers))


def independent(values: tuple[Array, ...], order: int) -> list[Taylor]:
    """One variable for each value, expanded about that value."""
    constant = (0,) * len(values)
    return [
        Taylor({constant: value} | ({raised(constant, i): 1.0} if order else {}), order)
        for i, value in enumerate(values)
    ]
