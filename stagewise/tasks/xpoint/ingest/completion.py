"""Making a whole frame of what a file gave: all on one grid, with ψ, B and Jz."""

import numpy as np
from scipy import ndimage
from scipy.sparse.linalg import LinearOperator, gmres

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.field import physics
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, Mask
from stagewise.tasks.xpoint.ingest.raw import Offset, RawFrame, filled

FILLING_STEPS = 40


def completed(raw: RawFrame, grid: Grid, file: str, number: int) -> Frame:
    """Derive whichever of ψ, B and Jz the file lacks."""
    box = slice(grid.shape[0]), slice(grid.shape[1])
    fields = {n: _moved(it[box], raw.offsets.get(n), grid) for n, it in raw.fields.items()}
    samples = {n: _moved(it[box], raw.offsets.get(f"@{n}"), grid) for n, it in raw.samples.items()}
    masked = None if raw.masked is None else raw.masked[box]
    if masked is not None and ("bx" not in fields or raw.offsets):  # B reaches a sample further
        masked = _widened(masked, grid)
    if "bx" not in fields:
        fields["bx"], fields["by"] = physics.field_from_flux(fields["psi"], grid)
    if "psi" not in fields and masked is not None:
        fields["bx"], fields["by"] = _continued(fields["bx"], fields["by"], masked, grid)
        fields["psi"] = filled(physics.flux_from_field(fields["bx"], fields["by"], grid), masked)
    if "psi" not in fields:
        fields["psi"] = physics.flux_from_field(fields["bx"], fields["by"], grid)
    if "jz" not in fields:
        fields["jz"] = physics.current(fields["bx"], fields["by"], grid)
        if masked is not None and not (rim := _widened(masked, grid)).all():
            fields["jz"] = filled(fields["jz"], rim)
    _require_single_precision(raw.where, fields)
    psi, bx, by, jz = (fields[name].astype(np.float32) for name in ("psi", "bx", "by", "jz"))
    known = raw.plane, masked, samples, raw.reading
    return Frame(file, number, raw.time, grid, psi, bx, by, jz, *known)


def _widened(masked: Mask, grid: Grid) -> Mask:
    return ndimage.maximum_filter(masked, 3, mode=grid.filter_modes)


def _moved(values: Array, offset: Offset | None, grid: Grid) -> Array:
    """Interpolate values that lie less than a cell off the grid. At a wall, extrapolate."""
    for axis, share in enumerate(offset or ()):
        rows = np.moveaxis(values, axis, 0)[:: 1 if share > 0 else -1]
        beyond = rows[-1:] if grid.periodic[axis] else 2 * rows[:1] - rows[1:2]
        rows = (1 - abs(share)) * rows + abs(share) * np.concatenate([beyond, rows[:-1]])
        values = np.ascontiguousarray(np.moveaxis(rows[:: 1 if share > 0 else -1], 0, axis))
    return values


def _continued(bx: Array, by: Array, masked: Mask, grid: Grid) -> Array:
    """Fill the masked part with a B that has no divergence, as any other would distort all of ψ."""
    field = np.stack([bx, by])

    def of_its_flux(field: Array) -> Array:
        psi = physics.flux_from_field(field[0], field[1], grid)
        return np.stack(physics.field_from_flux(psi, grid))[:, masked].ravel()

    def divergent(inside: Array) -> Array:
        alone = np.zeros_like(field)
        alone[:, masked] = inside.reshape(2, -1)
        return inside - of_its_flux(alone)

    lack = of_its_flux(field) - field[:, masked].ravel()
    operator = LinearOperator((len(lack), len(lack)), divergent, dtype=float)
    change, _ = gmres(operator, lack, rtol=1e-3, restart=FILLING_STEPS, maxiter=1)
    field[:, masked] += change.reshape(2, -1)
    return field


def _require_single_precision(where: str, fields: dict[str, Array]) -> None:
    limits = np.finfo(np.float32)
    largest = {name: physics.largest(values) for name, values in fields.items()}
    for name in fields:
        vanishes = name == "bx" and 0 < max(largest["bx"], largest["by"]) < float(limits.tiny) * 1e6
        if largest[name] > float(limits.max) or vanishes:
            raise UserError(f"{where}: {name} is out of float32's range; use other units")
