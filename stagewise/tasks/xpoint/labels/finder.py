"""The classical finder: denoise B, find its nulls, and keep the deep ones.

The nulls are those of the bilinear interpolant of B, classed by the Jacobian there. None are taken
from where a frame has no field, but only the residue of rounding and of its solver's errors.
Residue is faint, and it changes sign from sample to sample. A field that is merely weak, as a
dipole's is far out, is smooth, and keeps its nulls.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from stagewise.core.console import counted
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Indices, Mask, largest, rms
from stagewise.tasks.xpoint.field.points import Found
from stagewise.tasks.xpoint.labels.denoising import Denoiser, denoised
from stagewise.tasks.xpoint.labels.depth import AROUND, deepest_first
from stagewise.tasks.xpoint.labels.options import Finding

CROWDED = 4.0  # cells between two nulls
FEWEST = 4  # nulls, for most of them to be crowded

ZERO = 1e-13  # below this share of the strongest field, a value is zero
SAME_PLACE = 1e-7  # in cells
PARALLEL = 1e-5  # sine of the angle below which the lines Bx = 0 and By = 0 do not cross
STRIP_CELLS = 100_000

# What counts as residue. The first four are shares of the rms of B.
ROUNDING_NOISE = 2e-5  # of one component, while the other may be strong
FAINT = 0.05  # of both components, over an area
DRIFT = 3e-3  # the most that a solver's smooth errors reach, beside such an area
RINGING = 0.3  # the most that its ripples reach, at the field's edge
RINGING_CELLS = 5
LEAST_AREA = 0.01  # as a share of the frame; a null's own surroundings are faint too
WINDOW = 5  # cells
ROUGH = 0.5  # second differences over values, as in a wave of nine cells


@dataclass
class Finder:
    """Finds the points of frame after frame, and keeps count of those that it denoised."""

    options: Finding
    denoised_files: list[str] = field(default_factory=list)  # once for each frame

    def __call__(self, frame: Frame) -> Found:
        frame, points = self.every_null(frame)
        if self.options.min_depth is not None:
            points = deepest_first(frame, points, self.options.min_depth)
        return Found(frame, points)

    def every_null(self, frame: Frame) -> Found:
        """Find the nulls of any depth, after taking off noise as the options say."""
        if not self.options.denoise:
            return Found(frame, raw_nulls(frame))
        smooth = denoised(frame, self.options.denoise)
        found = nulls_of_quiet_frame(frame) if smooth is frame else Found(smooth, nulls_of(smooth))
        if found.frame is not frame:
            self.denoised_files.append(frame.file)
        return found

    def in_words(self) -> str:
        count = len(self.denoised_files)
        return f"; took noise off {counted(count, 'frame')}" if count else ""


def nulls_of_quiet_frame(frame: Frame) -> Found:
    """Find the nulls of a frame that counts as clean.

    Along a flat current sheet, even the faintest noise makes a crowd of false nulls. It is taken
    off only where that is seen to happen.
    """
    as_given = Found(frame, nulls_of(frame))
    places = np.concatenate(list(as_given.points.values()))
    if len(places) < FEWEST:
        return as_given
    distances, _ = KDTree(places, boxsize=frame.grid.boxsize).query(places, 2)
    if np.median(distances[:, 1]) > CROWDED:
        return as_given
    smooth = Denoiser(frame, faintest=0).denoised("auto")
    points = nulls_of(smooth)
    is_thinned = sum(map(len, points.values())) <= len(places) / 2
    return Found(smooth, points) if is_thinned else as_given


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
    zero = ZERO * strongest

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
    rows = grid.shape[0] if grid.periodic[0] else grid.shape[0] - 1
    width = grid.shape[1] + 1 if grid.periodic[1] else grid.shape[1]
    height = max(1, STRIP_CELLS // width)
    cells = []
    for start in range(0, rows, height):
        stop = min(start + height, rows) + 1
        strip = slice(start, stop) if stop <= len(bx) else np.arange(start, stop) % len(bx)
        both = _may_vanish(bx[strip], zero, width) & _may_vanish(by[strip], zero, width)
        cells.append(start * width + np.flatnonzero(both))
    return np.divmod(np.concatenate(cells), width)


def _may_vanish(values: Array, zero: float, width: int) -> Mask:
    """Mark, in a flat array, the cells whose corners are not all positive, negative or zero.

    A `width` of one more than that of `values` repeats their first column.
    """
    rows, columns = values.shape
    signs = np.empty((rows, width), np.int8)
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
) -> Mask:
    """Mark which nulls lie on a sample of zero field that has another beside it."""
    nodes = np.round(places)
    on_node = np.abs(places - nodes).max(axis=1) <= SAME_PLACE
    neighbours = grid.wrap(nodes[:, None] + AROUND).astype(int)
    within = (neighbours >= 0) & (neighbours < grid.shape)
    i, j = np.moveaxis(neighbours * within, -1, 0)
    zero = within.all(axis=-1) & (field_at(i, j) == 0).all(axis=0)
    return on_node & zero.any(axis=1)


def field_free(frame: Frame) -> Mask | None:
    """Mark the samples at which a null would be one of the residue, or return None if none are."""
    unit = rms(frame.bx, frame.by) or 1.0
    bx, by = np.abs(frame.bx) / unit, np.abs(frame.by) / unit
    free = _residue(frame.bx, bx < ROUNDING_NOISE, frame)
    free |= _residue(frame.by, by < ROUNDING_NOISE, frame)
    strength = np.maximum(bx, by)
    faint = strength < FAINT
    if faint.mean() >= LEAST_AREA:
        free |= _areas(strength == 0, frame)
        residue = _residue(frame.bx, faint, frame) & _residue(frame.by, faint, frame)
        if residue.mean() >= LEAST_AREA:
            free |= _surroundings(residue, strength, frame)
    return free if free.any() else None


def _surroundings(residue: Mask, strength: Array, frame: Frame) -> Mask:
    """Widen the residue over all that is about as faint, and on over the ripples at its edge."""
    level = max(DRIFT, 2 * float(np.percentile(strength[residue], 90)))
    area = ndimage.binary_propagation(residue, mask=_areas(strength < level, frame))
    for _ in range(RINGING_CELLS):
        area = ndimage.maximum_filter(area, 3, mode=frame.grid.filter_modes) & (strength < RINGING)
    return area


def _areas(marked: Mask, frame: Frame) -> Mask:
    """Unmark single samples and lines, as the middle of a current sheet is one."""
    modes = frame.grid.filter_modes
    return ndimage.maximum_filter(ndimage.minimum_filter(marked, 3, mode=modes), 3, mode=modes)


def _residue(values: Array, faint: Mask, frame: Frame) -> Mask:
    """Mark the samples around which `values` are rough, and all `faint`."""
    modes = frame.grid.filter_modes
    faint = faint if frame.masked is None else faint & ~frame.masked
    if not (faint[:-2] & faint[1:-1] & faint[2:] & (values[1:-1] != 0)).any():
        return np.zeros_like(faint)
    bend = ndimage.laplace(values, mode=modes)
    up, down, size = (
        ndimage.maximum_filter(local, WINDOW, mode=modes) for local in (bend, -bend, np.abs(values))
    )
    is_rough = np.minimum(up, down) > ROUGH * size  # a steep decay bends only one way
    return ndimage.minimum_filter(faint, WINDOW, mode=modes) & is_rough
