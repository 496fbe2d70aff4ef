"""Frames from Gkeyll's field files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from stagewise.core.console import UserError, counted, note
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.readers import modal
from stagewise.tasks.xpoint.readers.contents import (
    Axis,
    Contents,
    NoFieldError,
    in_memory,
    size_name,
)
from stagewise.tasks.xpoint.readers.gkyl import GkylArray, read_gkyl

FIELD_FILE = re.compile(r"(.*[-_])?field_(\d+)\.gkyl", re.IGNORECASE)
NAMES = "Ex", "Ey", "Ez", "Bx", "By", "Bz", "phi_E", "phi_B"
COMPONENTS = len(NAMES)


@contextmanager
def read_gkeyll(path: Path, options: Reading) -> Iterator[Contents]:
    stored = read_gkyl(path)
    array = sampled(path, stored, options)
    *cells, components = array.values.shape
    if components != COMPONENTS:
        raise _no_field(path, array)
    if len(cells) != 2:
        raise UserError(f"{path}: is a {len(cells)}-D field ({size_name(cells)}), not 2-D")
    if not FIELD_FILE.fullmatch(path.name):
        note(f"{path}: not named NAME-field_N.gkyl; taking components 3 and 4 for Bx and By")
    axes = [Axis(name, array.centres(n)) for n, name in enumerate("xy")]
    arrays = {name: in_memory(array.values[..., n], axes) for n, name in enumerate(NAMES)}
    if isinstance(time := array.metadata.get("time"), int | float):
        arrays["@time"] = in_memory(np.array(time))
    yield Contents("Gkeyll", {None: lambda: arrays}, subcells=cells[0] // len(stored.values))


def sampled(path: Path, array: GkylArray, options: Reading) -> GkylArray:
    """Turn 2-D modal coefficients into values at points, and leave anything else as it is."""
    stated = array.metadata
    order = stated.get("polyOrder", stated.get("poly_order", options.poly_order))
    basis = stated.get("basisType", stated.get("basis_type", options.basis))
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
