"""Checking the arrays of a trajectory, whatever file they came from."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from stagewise.core.console import UserError, counted, note
from stagewise.tasks.particles.trajectories import MATERIAL, Trajectory

ABRUPT = 5  # a jump is this many times as long as the step before it
CLOSE = 0.1  # of a jump: how near to another particle's place a swapped row lands
MOVING = 1e-5  # of the largest coordinate: far more than rounding


def checked_trajectory(
    where: str, name: str, positions: Any, types: Any, material: Any = None
) -> Trajectory:
    """Make a trajectory from arrays as a file has them. An error starts with `where`.

    `material` is as GNS has it, or maps the names of properties to their values.
    """
    positions = _as_floats(where, "positions", positions)
    if positions.ndim != 3 or positions.shape[2] not in (2, 3) or not positions.size:
        raise UserError(
            f"{where}: the positions have the shape {positions.shape}; expected (steps, particles, "
            "2 or 3)"
        )
    if not np.isfinite(positions).all():
        step, particle, _ = np.argwhere(~np.isfinite(positions))[0]
        raise UserError(
            f"{where}, step {step}: particle {particle} is at {positions[step, particle].tolist()}"
            "; mend the trajectory, or leave it out"
        )
    count = positions.shape[1]
    types = _per_particle(where, "particle types", types, count)
    if (types % 1).any() or abs(types).max() >= 2**31:
        raise UserError(f"{where}: the particle types must be small whole numbers")
    properties = {
        key: _per_particle(where, f"{key} properties", values, count)
        for key, values in _named_properties(where, material, count).items()
    }
    return Trajectory(name, positions, types.astype(np.int64), properties)


def _named_properties(where: str, material: Any, count: int) -> Mapping[str, Any]:
    """Name GNS's material property, or each column of one that is [particle, property]."""
    if material is None or isinstance(material, Mapping):
        return material or {}
    values = _as_floats(where, "material properties", material)
    if values.ndim == 2 and len(values) == count and values.shape[1] > 1:
        return {f"{MATERIAL}_{place}": column for place, column in enumerate(values.T)}
    return {MATERIAL: values}


def _per_particle(where: str, what: str, given: Any, count: int) -> NDArray[np.floating]:
    values = _as_floats(where, what, given)
    if values.size not in (1, count) or values.squeeze().ndim > 1:
        raise UserError(
            f"{where}: the {what} have the shape {values.shape}; expected one number, or one for "
            f"each of the {count:,} particles of positions that are (steps, particles, axes)"
        )
    if not np.isfinite(values).all():
        raise UserError(f"{where}: some {what} are not finite")
    return np.resize(values, count)


def _as_floats(where: str, what: str, given: Any) -> NDArray[np.floating]:
    try:
        values = np.asarray(given)
    except ValueError:
        raise UserError(f"{where}: the {what} have rows of different lengths") from None
    except (TypeError, RuntimeError) as error:  # of a tensor that numpy cannot hold
        raise UserError(f"{where}: the {what} are no array ({error})") from None
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where}: the {what} are not numbers")
    is_single = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return values.astype(np.float32 if is_single else np.float64, copy=False)


def without_repeats(where: str, positions: NDArray[np.floating]) -> NDArray[np.floating]:
    """Leave out each frame that was written twice: all stands still in it, and then moves on."""
    moves = abs(np.diff(positions, axis=0)).max(axis=(1, 2))
    is_moving = np.pad(moves > MOVING * abs(positions).max(), 1, constant_values=(True, False))
    repeats = np.flatnonzero((moves == 0) & is_moving[:-2] & is_moving[2:]) + 1
    if not len(repeats):
        return positions
    _note_repeats(where, len(repeats))
    return np.delete(positions, repeats, axis=0)


@cache  # as convert reads a file twice
def _note_repeats(where: str, count: int) -> None:
    note(f"{where}: left out {counted(count, 'frame')} that only repeat the one before")


def require_steady_rows(where: str, positions: NDArray[np.floating]) -> None:
    """Stop if rows swap their particles: they jump at once, and each to the place of another."""
    if len(positions) < 3 or positions.shape[1] < 2:
        return
    spans = np.ptp(positions, axis=(0, 1))

    def length(moves: NDArray[np.floating]) -> NDArray[np.floating]:
        return np.linalg.norm(np.minimum(abs(moves), spans - abs(moves)), axis=-1)  # if it wraps

    spacing = np.median(KDTree(positions[0]).query(positions[0], [2])[0])
    before = length(positions[1] - positions[0])
    # The first step has none before it, so it is abrupt if the next does not continue it.
    before = np.where(
        length(positions[2] - 2 * positions[1] + positions[0]) > before / 2, 0, before
    )
    for step in range(1, len(positions)):
        old, new = positions[step - 1], positions[step]
        moved = length(new - old)
        rows = np.flatnonzero((moved > ABRUPT * before) & (moved > spacing / 2))
        before = moved
        if len(rows) < 2:
            continue
        landed, others = KDTree(old).query(new[rows])
        replaced = KDTree(new).query(old[rows])[0]
        swapped = (np.maximum(landed, replaced) < CLOSE * moved[rows]) & (others != rows)
        if np.isin(others[swapped], rows[swapped]).any():
            raise UserError(
                f"{where}, step {step}: particles trade places, so the rows change their order; "
                "sort each frame by the particles' ids, or dump the column id"
            )
