"""One run of a particle simulation, and what makes it sound."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError

Array = NDArray[np.float64]
AXES = "xyz"


@dataclass(frozen=True)
class Trajectory:
    name: str
    positions: Any  # [step, particle, axis]: an array, or an HDF5 dataset that is read by slices
    types: NDArray[np.int64]  # [particle]
    material: NDArray[np.floating] | None  # [particle]

    def frames(self, start: int = 0, stop: int | None = None) -> Array:
        return np.asarray(self.positions[start:stop], np.float64)

    def frame(self, step: int) -> Array:
        return np.asarray(self.positions[step], np.float64)

    def windows(self, length: int) -> Iterator[Array]:
        """Yield every `length` frames in a row."""
        for start in range(len(self.positions) - length + 1):
            yield self.frames(start, start + length)

    def digest(self) -> str:
        """Hash the values alone, whatever their name, dtype or file."""
        digest = hashlib.sha256(repr(self.positions.shape).encode())
        for part in (*self.positions, self.types, () if self.material is None else self.material):
            digest.update(np.asarray(part, "<f8").tobytes())
        return digest.hexdigest()


def checked(where: str, name: str, positions: Any, types: Any, material: Any) -> Trajectory:
    """Make a trajectory from arrays as a file has them. An error starts with `where`."""
    positions = _numbers(where, "positions", positions)
    if positions.ndim != 3 or positions.shape[2] not in (2, 3) or not positions.size:
        raise UserError(
            f"{where}: the positions have the shape {positions.shape}; expected (steps, particles, "
            "2 or 3)"
        )
    for step, particle, _ in np.argwhere(~np.isfinite(positions))[:1]:
        raise UserError(
            f"{where}, step {step}: particle {particle} is at {positions[step, particle].tolist()}"
            "; mend the trajectory, or leave it out"
        )
    count = positions.shape[1]
    types = _per_particle(where, "particle types", types, count)
    if (types % 1).any() or abs(types).max() >= 2**31:
        raise UserError(f"{where}: the particle types must be small whole numbers")
    if material is not None:
        material = _per_particle(where, "material properties", material, count)
    return Trajectory(name, positions, types.astype(np.int64), material)


def _per_particle(where: str, what: str, given: Any, count: int) -> NDArray[np.floating]:
    values = _numbers(where, what, given)
    if values.size not in (1, count) or values.squeeze().ndim > 1:
        raise UserError(
            f"{where}: the {what} have the shape {values.shape}; expected one number, or one for "
            f"each of the {count:,} particles of positions that are (steps, particles, axes)"
        )
    if not np.isfinite(values).all():
        raise UserError(f"{where}: some {what} are not finite")
    return np.resize(values, count)


def _numbers(where: str, what: str, given: Any) -> NDArray[np.floating]:
    try:
        values = np.asarray(given)
    except ValueError:
        raise UserError(f"{where}: the {what} have rows of different lengths") from None
    except (TypeError, RuntimeError) as error:  # of a tensor that numpy cannot hold
        raise UserError(f"{where}: the {what} are no array ({error})") from None
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where}: the {what} are not numbers")
    single = values.dtype.kind == "f" and values.dtype.itemsize <= 4
    return values.astype(np.float32 if single else np.float64, copy=False)
