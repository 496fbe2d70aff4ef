"""Points as CSV, which `find`, `predict` and the label stage all write."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.ndimage import map_coordinates

from stagewise.io.tables import saved_rows
from stagewise.tasks.xpoint.field.frame import Array, Frame, flux_per_period

COLUMNS = ("file", "kind", "x", "y", "i", "j", "frame", "time", "psi", "jz")

Labels = dict[tuple[str, int], Array]  # X-points as indices (n, 2), by run and frame number


class Found(NamedTuple):
    """Points by kind, and the frame that they are nulls of: the given one, or one with less noise.

    Each row has fractional indices, and after them any further columns.
    """

    frame: Frame
    points: dict[str, Array]


def interpolated(values: Array, indices: Array) -> Array:
    """Interpolate a field bilinearly at fractional indices (n, 2)."""
    return map_coordinates(values, indices.T, order=1, mode="grid-wrap", output=float)


def values_at(frame: Frame, indices: Array) -> tuple[Array, Array]:
    """Interpolate ψ and Jz at fractional indices (n, 2)."""
    grid = frame.grid
    psi, jz = interpolated(frame.psi, indices), interpolated(frame.jz, indices)
    for axis in np.flatnonzero(grid.periodic).tolist():  # across the seam, ψ does not start over
        psi += (indices[:, axis] - grid.shape[axis] + 1).clip(0) * flux_per_period(frame.psi, axis)
    return psi, jz


def point_rows(
    frame: Frame, kind: str, indices: Array, known_psi: Array | None = None
) -> Iterator[list[object]]:
    """Format points (n, 2) as rows of COLUMNS. ψ is interpolated, unless it is known."""
    grid = frame.grid
    psi, jz = values_at(frame, indices)
    if known_psi is not None:
        psi = known_psi
    indices = grid.wrap(indices.round(6))
    # Nine digits of a cell, so that a point at the origin does not come out as 1e-15.
    digits = 9 - math.floor(math.log10(min(map(abs, grid.spacing))))
    places = grid.coordinates(indices).round(digits) + 0.0
    time = "" if math.isnan(frame.time) else f"{frame.time:.10g}"
    for place, index, flux, current in zip(places, indices, psi, jz, strict=True):
        position = [f"{value:.10g}" for value in (*place, *index)]
        yield [frame.file, kind, *position, frame.number, time, f"{flux:.6g}", f"{current:.6g}"]


def read_labels(folder: Path) -> Labels:
    """Read what the label stage wrote. A frame that it left out is absent, and not empty."""
    with (folder / "frames.csv").open(encoding="utf-8", newline="") as stream:
        runs = {(row["file"], int(row["frame"])): row["run"] for row in saved_rows(stream)}
    points: dict[tuple[str, int], list[list[float]]] = {key: [] for key in runs}
    with (folder / "points.csv").open(encoding="utf-8", newline="") as stream:
        for row in saved_rows(stream):
            if row["kind"] == "X":
                points[row["file"], int(row["frame"])].append([float(row["i"]), float(row["j"])])
    return {(runs[key], key[1]): np.reshape(found, (-1, 2)) for key, found in points.items()}
