"""Frames from Gkeyll's field files."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from stages.console import UserError, counted, note
from stages.xpoint.ingest import modal
from stages.xpoint.ingest.gkyl import GkylArray, read_gkyl
from stages.xpoint.ingest.options import Reading
from stages.xpoint.ingest.raw import FieldFile, NoFieldError, RawFrame, raw_frame, size_name

FIELD_FILE = re.compile(r"(.*[-_])?field_(\d+)\.gkyl", re.IGNORECASE)
COMPONENTS = 8  # Ex, Ey, Ez, Bx, By, Bz and two potentials
BX, BY = 3, 4


def gkeyll_file(path: Path, options: Reading) -> FieldFile:
    def read(_positions: Sequence[int]) -> Iterator[RawFrame]:
        stored = read_gkyl(path)
        array = sampled(path, stored, options)
        *cells, components = array.values.shape
        if components != COMPONENTS:
            raise _no_field(path, array)
        if len(cells) != 2:
            raise UserError(f"{path}: is a {len(cells)}-D field ({size_name(cells)}), not 2-D")
        if not FIELD_FILE.fullmatch(path.name):
            note(f"{path}: not named NAME-field_N.gkyl; taking components 3 and 4 for Bx and By")
        fields = {"bx": array.values[..., BX], "by": array.values[..., BY]}
        time = array.metadata.get("time")
        time = time if isinstance(time, int | float) else math.nan
        frame = raw_frame(str(path), fields, [array.centres(0), array.centres(1)], time)
        yield replace(frame, subcells=cells[0] // len(stored.values))

    return FieldFile(read)


def sampled(path: Path, array: GkylArray, options: Reading) -> GkylArray:
    """Turn 2-D modal coefficients into values at points, and leave anything else as it is."""
    order = array.metadata.get("polyOrder", options.poly_order)
    basis = array.metadata.get("basisType", options.basis)
    if not order or array.values.ndim != 3:
        return array
    if basis not in modal.BASES or order not in range(1, modal.HIGHEST_ORDER + 1):
        raise UserError(
            f"{path}: has the {basis} basis of order {order}; serendipity and tensor bases "
            f"up to order {modal.HIGHEST_ORDER} can be read"
        )
    if array.values.shape[-1] % len(modal.degrees(basis, order)):
        raise UserError(
            f"{path}: its {array.values.shape[-1]} values per cell do not fit the {basis} basis "
            f"of order {order}"
        )
    values = modal.evaluate(array.values, basis, order, options.subcells)
    return replace(array, values=values, metadata={**array.metadata, "polyOrder": order})


def _no_field(path: Path, array: GkylArray) -> UserError:
    *cells, per_cell = array.values.shape
    if FIELD_FILE.fullmatch(path.name) and per_cell > COMPONENTS and len(cells) != 2:
        return UserError(f"{path}: is a {len(cells)}-D field ({size_name(cells)}), not 2-D")
    if FIELD_FILE.fullmatch(path.name) and "polyOrder" not in array.metadata:
        for order in range(1, modal.HIGHEST_ORDER + 1):
            for basis in modal.BASES:
                if per_cell == COMPONENTS * len(modal.degrees(basis, order)):
                    return UserError(
                        f"{path}: is modal but does not state its basis; its {per_cell} values per "
                        f"cell fit --basis {basis} --poly-order {order} (in params.yaml, "
                        "convert.basis and convert.poly_order)"
                    )
    read_as = f"at order {array.metadata['polyOrder']}, " if "polyOrder" in array.metadata else ""
    return NoFieldError(
        f"{path}: holds no magnetic field: {read_as}it has {counted(per_cell, 'component')}, "
        f"and a Gkeyll field file has {COMPONENTS}"
    )
