"""Turning a snapshot into a frame that is indexed [x, y], with its ghost cells left out."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.ingest import layouts, raw
from stagewise.tasks.xpoint.ingest.layouts import Layout
from stagewise.tasks.xpoint.ingest.options import Reading
from stagewise.tasks.xpoint.ingest.raw import UNEVEN, Offset, RawFrame
from stagewise.tasks.xpoint.ingest.snapshots import Slab, Snapshot
from stagewise.tasks.xpoint.readers.contents import Axis, size_name

# Where Bx and By lie, in cells from the coordinates: on Yee's grid, or on each cell's upper faces.
STAGGERINGS: dict[str, dict[str, Offset]] = {
    "yee": {"bx": (0, 0.5), "by": (0.5, 0)},
    "upper": {"bx": (0.5, 0), "by": (0, 0.5)},
}

Points = NDArray[Any] | None


def arranged(snapshot: Snapshot, layout: Layout, options: Reading) -> RawFrame:
    where, ghosts = snapshot.where, options.ghosts
    sources = layouts.sources(snapshot, layout.plane, options)
    slabs = {name: snapshot.fields[role] for name, (role, _) in sources.items()}
    slabs |= {f"@{name}": it for name, it in snapshot.samples.items()}
    slabs = {name: _turned(it, snapshot.leader, layout) for name, it in slabs.items()}
    first = slabs[next(iter(sources))]
    if min(first.values.shape) - 2 * ghosts < raw.SMALLEST_SIDE:
        size = size_name(first.values.shape)
        raise UserError(f"{where}: --ghosts {ghosts} leaves too little of its {size} samples")
    named = layouts.coordinates(snapshot, layout.plane, ghosts)
    points = [
        _inside(own.points, False, size, ghosts)
        if own.points is not None
        else _inside(other, layout.swapped, size, ghosts)
        for own, other, size in zip(first.axes, named, first.values.shape, strict=True)
    ]
    slabs = {name: _without_ghosts(it, ghosts) for name, it in slabs.items()}

    offsets: dict[str, Offset] = {}
    has_faces = "bx" in slabs and _are_faces(slabs["bx"], slabs["by"])
    if all(axis.points is not None for it in slabs.values() for axis in it.axes):
        slabs, points, offsets = _on_one_grid(where, slabs)
    elif has_faces:
        slabs = _at_centres(slabs)
    is_stated = has_faces or "bx" in offsets or "by" in offsets
    if layout.staggering and "bx" in slabs and not is_stated:
        offsets |= STAGGERINGS[layout.staggering]

    fields = {name: slabs[name].values for name in sources}
    fields |= {name: -1.0 * fields[name] for name, (_, sign) in sources.items() if sign < 0}
    samples = {name: slabs[f"@{name}"].values for name in snapshot.samples}
    frame = raw.raw_frame(where, fields, samples, points, layout.plane)
    taken = " and ".join(slabs[name].key for name in sources if name != "jz")
    words = [
        f"{snapshot.kind}, {taken} {layout}{layout.reason}",
        *["staggered"] * (is_stated or "bx" in offsets),
        *[f"without {ghosts} ghost cells a side"] * (ghosts > 0),
    ]
    time, reading = snapshot.time, ", ".join(words)
    return replace(frame, time=time, subcells=snapshot.subcells, offsets=offsets, reading=reading)


def _turned(slab: Slab, leader: Slab, layout: Layout) -> Slab:
    differs = all(slab.letters) and slab.letters == leader.letters[::-1] != leader.letters
    slab = slab.transposed() if differs != layout.swapped else slab
    (first, second), (nx, ny) = slab.letters, slab.values.shape
    if first > second > "" and nx == ny:  # misnamed; in a square, coordinates go with their names
        return slab._replace(axes=slab.axes[::-1])
    return slab


def _inside(points: Points, swapped: bool, size: int, ghosts: int) -> Points:
    """Cut the ghost cells off a line or a mesh of coordinates, if it has them."""
    if points is None:
        return None
    points, inner = np.squeeze(points), slice(ghosts, -ghosts or None)
    if points.ndim == 2:
        return (points.T if swapped else points)[inner, inner]
    return points[inner] if points.ndim == 1 and len(points) >= size - (ghosts > 1) else points


def _without_ghosts(slab: Slab, ghosts: int) -> Slab:
    inner = slice(ghosts, -ghosts or None)
    axes = tuple(Axis(name, None if it is None else it[inner]) for name, it in slab.axes)
    return Slab(slab.key, slab.values[inner, inner], axes)


def _are_faces(bx: Slab, by: Slab) -> bool:
    return np.subtract(bx.values.shape, by.values.shape).tolist() == [1, -1]


def _at_centres(slabs: dict[str, Slab]) -> dict[str, Slab]:
    """Average what lies on the cells' faces or corners."""
    bx, by = slabs["bx"].values, slabs["by"].values

    def centred(values: NDArray[Any]) -> NDArray[Any]:
        values = values[1:] / 2 + values[:-1] / 2 if len(values) == len(bx) else values
        return values[:, 1:] / 2 + values[:, :-1] / 2 if values.shape[1] == by.shape[1] else values

    return {name: it._replace(values=centred(it.values)) for name, it in slabs.items()}


def _on_one_grid(
    where: str, slabs: dict[str, Slab]
) -> tuple[dict[str, Slab], list[Points], dict[str, Offset]]:
    """Place arrays that each have coordinates of their own on the grid of B's lowest ones."""
    grids = {
        name: raw.even_grid(where, it.values.shape, [axis.points for axis in it.axes], it.letters)
        for name, it in slabs.items()
    }
    leading = [grids[name] for name in (("bx", "by") if "bx" in slabs else ("psi",))]
    spacing = np.array(leading[0].spacing)
    origin = np.min([it.origin / spacing for it in leading], axis=0) * spacing
    nx, ny = np.min([it.shape for it in leading], axis=0).tolist()
    common, offsets = Grid((nx, ny), tuple(origin), leading[0].spacing), {}
    for name, grid in grids.items():
        start, end = common.indices(grid.coordinates(np.array([(0, 0), (nx, ny)])))
        spare = np.subtract(grid.shape, common.shape)
        if max(abs(start)) >= 1 or max(abs(end - start - (nx, ny))) > UNEVEN or {*spare} - {0, 1}:
            raise UserError(
                f"{where}: {slabs[name].key} is {grid}, but the field is {common}; both must be "
                "on one grid"
            )
        if max(abs(start)) > UNEVEN:
            offsets[name] = tuple(start.round(2).tolist())
    cut = {name: it._replace(values=it.values[:nx, :ny]) for name, it in slabs.items()}
    return cut, [common.axis(0), common.axis(1)], offsets
