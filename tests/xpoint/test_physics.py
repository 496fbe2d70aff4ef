import numpy as np
import pytest

from stagewise.tasks.xpoint.field.frame import (
    Grid,
    current,
    field_from_flux,
    flux_from_field,
    periodic_axes,
)
from tests.fields import mesh


def errors(periodic, cells):
    """Of ψ, Bx, By and Jz, for a wave on a mean field in cells that are not square."""
    wraps = periodic_axes(periodic)
    shape = (cells, 3 * cells // 2)
    lengths = [2 * np.pi if wrap else 4.0 for wrap in wraps]
    grid = Grid(shape, (1.0, -2.0), tuple(np.divide(lengths, shape)), wraps)
    x, y = mesh(grid)
    psi = np.sin(x + 1) * np.cos(2 * y) + 0.5 * y - 0.2 * x
    bx, by = -2 * np.sin(x + 1) * np.sin(2 * y) + 0.5, -np.cos(x + 1) * np.cos(2 * y) + 0.2
    derived = [flux_from_field(bx, by, grid), *field_from_flux(psi, grid)]
    derived.append(current(bx, by, grid))
    exact = [psi - psi.mean(), bx, by, 5 * np.sin(x + 1) * np.cos(2 * y)]
    return np.abs(np.subtract(derived, exact)).max(axis=(1, 2))


@pytest.mark.parametrize("periodic", ["xy", "x", "y", "none"])
def test_derived_fields_converge_to_the_analytic_ones_at_second_order(periodic):
    coarse, fine = errors(periodic, 48), errors(periodic, 96)
    assert (fine < 0.01).all()
    assert (coarse / fine > 3.5).all()
