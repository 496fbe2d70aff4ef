"""Gkeyll's modal bases in 2-D: products of Legendre polynomials, orthonormal on [-1, 1]²."""

import numpy as np
from numpy.polynomial.legendre import legvander
from numpy.typing import NDArray

BASES = ("serendipity", "tensor")
HIGHEST_ORDER = 3


def degrees(basis: str, order: int) -> list[tuple[int, int]]:
    """List each basis function's degree in x and y, in the order that Gkeyll stores them."""
    pairs = [(m, n) for m in range(order + 1) for n in range(order + 1)]
    if basis == "serendipity":  # degrees of one are free; the others may add up to the order
        pairs = [pair for pair in pairs if sum(d for d in pair if d > 1) <= order]
    return sorted(pairs, key=lambda pair: (sum(pair), max(pair), pair[1]))


@np.errstate(all="ignore")  # values that are not finite are refused later, with their place
def evaluate(
    values: NDArray[np.floating], basis: str, order: int, points: int
) -> NDArray[np.floating]:
    """Sample (nx, ny, components × functions) as (nx × points, ny × points, components).

    One point stands for the cell's average; more are the centres of equal sub-cells.
    """
    m, n = np.transpose(degrees(basis, order))
    nx, ny, _ = values.shape
    coefficients = values.reshape(nx, ny, -1, len(m))
    if points == 1:
        return coefficients[..., 0] / 2
    centres = (2 * np.arange(points) + 1) / points - 1
    legendre = legvander(centres, order) * np.sqrt(np.arange(order + 1) + 0.5)
    functions = legendre[:, None, m] * legendre[None, :, n]
    sampled = np.einsum("xycf,pqf->xpyqc", coefficients, functions, optimize=True)
    return sampled.reshape(nx * points, ny * points, -1)
