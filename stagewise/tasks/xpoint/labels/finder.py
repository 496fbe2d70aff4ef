"""The classical finder: nulls of the bilinear interpolant of B, classed by the Jacobian there."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices
from stagewise.tasks.xpoint.field.physics import largest
from stagewise.tasks.xpoint.labels.residue import field_free

ROUNDING = 1e-13  # below this share of the strongest field, a value is zero
SAME_PLACE = 1e-7  # in cells
PARALLEL = 1e-5  # sine of the angle below which the lines Bx = 0 and By = 0 do not cross
STRIP_CELLS = 100_000


def nulls_of(frame: Frame) -> dict[str, Array]:
    """Find a frame's nulls by kind, leaving out any where it is masked or has no field."""
    marked = replace(frame, masked=field_free(frame))
    return {kind: marked.unmasked(points) for kind, points in raw_nulls(frame).items()}


def raw_nulls(frame: Frame) -> dict[str, Array]:
    """Find a frame's nulls by kind, leaving out only those in its masked part."""
    found = find_nulls(frame.bx, frame.by, frame.grid)
    return {kind: frame.unmasked(points) for kind, points in found.items()}


def find_nulls(bx: Array, by: Array, grid: Grid) -> dict[str, Array]:
    """Find the isolated nulls of B by kind, `X` and `O`, as sorted fractional indices (n, 2).

    Lines and regions of zero field have none.
    """
    strongest = max(largest(bx), largest(by))
    if strongest == 0:
        return {"X": np.empty((0, 2)), "O": np.empty((0, 2))}
    zero = ROUNDING * strongest

    def field_at(i: Indices, j: Indices) -> Array:
        """Look up B as (2, *i.shape), wrapped at the ends."""
        at = i % grid.shape[0], j % grid.shape[1]
        values = np.stack([bx[at], by[at]])
        return values * (np.abs(values) > zero)

    i, j = _candidate_cells(bx, by, zero, grid)
    corners = field_at(i + np.c_[[0, 0, 1, 1]], j + np.c_[[0, 1, 0, 1]]).swapaxes(0, 1)
    cell, within, jacobians = _solve_cells(corners.astype(float) / strongest)
    places = grid.wrap(np.column_stack([i, j])[cell] + within)
    places, jacobians = _merge_shared(places, jacobians, grid)

    determinant = np.linalg.det(jacobians)
    crossing = np.abs(determinant) > PARALLEL * np.linalg.norm(jacobians, axis=2).prod(axis=1)
    isolated = crossing & ~_borders_zero_field(places, field_at, grid)
    saddle = determinant * np.sign(grid.spacing).prod() < 0
    return {"X": places[isolated & saddle], "O": places[isolated & ~saddle]}


def _candidate_cells(bx: Array, by: Array, zero: float, grid: Grid) -> tuple[Indices, Indices]:
    """Find the cells in which both components may vanish, by strips that fit the CPU's cache."""
    rows, width = grid.shape[0] - (not grid.periodic[0]), grid.shape[1] + grid.periodic[1]
    height, cells = max(1, STRIP_CELLS // width), []
    for start in range(0, rows, height):
        stop = min(start + height, rows) + 1
        strip = slice(start, stop) if stop <= len(bx) else np.arange(start, stop) % len(bx)
        both = _may_vanish(bx[strip], zero, width) & _may_vanish(by[strip], zero, width)
        cells.append(start * width + np.flatnonzero(both))
    return np.divmod(np.concatenate(cells), width)


def _may_vanish(values: Array, zero: float, width: int) -> NDArray[np.bool_]:
    """Mark, in a flat array, the cells whose corners are not all positive, negative or zero.

    A `width` of one more than that of `values` repeats their first column.
    """
    signs, columns = np.empty((len(values), width), np.int8), values.shape[1]
    np.subtract((values > zero).view(np.int8), (values < -zero).view(np.int8), signs[:, :columns])
    signs[:, columns:] = signs[:, :1]
    flat = signs.ravel()
    corner = flat[: -width - 1]
    mixed = (corner != flat[1:-width]) | (corner != flat[width:-1]) | (corner != flat[width + 1 :])
    mixed[width - 1 :: width] = False
    return mixed


def _solve_cells(corners: Array) -> tuple[Indices, Array, Array]:
    """Solve for the nulls of B = a + b·u + c·v + d·u·v on unit squares, from corners (4, 2, n).

    Returns each null's cell, its (u, v), and its Jacobian as [component, direction].
    """

    def cross(p: Array, q: Array) -> Array:
        return p[0] * q[1] - p[1] * q[0]

    a = corners[0]
    b, c = corners[2] - a, corners[1] - a
    d = corners[3] - a - b - c
    # At a null, a + b·u is parallel to c + d·u, which is a quadratic in u.
    square, linear, constant = cross(b, d), cross(a, d) + cross(b, c), cross(a, c)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # This form of the roots stays accurate as the quadratic degenerates to a line.
        half = -(linear + np.copysign(np.sqrt(linear**2 - 4 * square * constant), linear)) / 2
        u = np.stack([half / square, constant / half])
        start, slope = a[:, None] + b[:, None] * u, c[:, None] + d[:, None] * u
        v = -(start * slope).sum(axis=0) / (slope * slope).sum(axis=0)
    within = np.stack([u, v], axis=-1)
    root, cell = np.nonzero((np.abs(within - 0.5) <= 0.5 + SAME_PLACE).all(axis=-1))
    along_u = b[:, cell] + d[:, cell] * v[root, cell]
    jacobians = np.stack([along_u.T, slope[:, root, cell].T], axis=-1)
    return cell, within[root, cell].clip(0, 1), jacobians


def _merge_shared(places: Array, jacobians: Array, grid: Grid) -> tuple[Array, Array]:
    """Merge the copies of a null on a grid line, which each cell that touches it has found."""
    order = np.lexsort(places.T[::-1])
    places, jacobians = places[order], jacobians[order]
    pairs = KDTree(places, boxsize=grid.boxsize).query_pairs(10 * SAME_PLACE, output_type="ndarray")
    first = np.arange(len(places))
    np.minimum.at(first, pairs[:, 1], pairs[:, 0])
    summed = np.zeros_like(jacobians)
    np.add.at(summed, first, jacobians)
    kept = np.unique(first)
    return places[kept], summed[kept]


def _borders_zero_field(
    places: Array, field_at: Callable[[Indices, Indices], Array], grid: Grid
) -> NDArray[np.bool_]:
    """Mark which nulls lie on a sample of zero field that has another beside it."""
    nodes = np.round(places)
    on_node = np.abs(places - nodes).max(axis=1) <= SAME_PLACE
    around = np.array([(di, dj) for di in (-1, 0, 1) for dj in (-1, 0, 1) if di or dj])
    neighbours = grid.wrap(nodes[:, None] + around).astype(int)
    within = (neighbours >= 0) & (neighbours < grid.shape)
    i, j = np.moveaxis(neighbours * within, -1, 0)
    zero = within.all(axis=-1) & (field_at(i, j) == 0).all(axis=0)
    return on_node & zero.any(axis=1)
