"""The ways to take a snapshot's arrays: in which plane, and with which axis first."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import UserError, listed
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.ingest import raw
from stagewise.tasks.xpoint.ingest.raw import UNEVEN, Offset, RawFrame
from stagewise.tasks.xpoint.ingest.snapshots import Slab, Snapshot
from stagewise.tasks.xpoint.readers.contents import MAGNETIC_ROLES, Axis, last_name, size_name
from stagewise.tasks.xpoint.readers.options import Reading

# The vector potential that is a plane's ψ, and its sign: x × z is −y.
POTENTIALS = {"xy": ("az", 1), "xz": ("ay", -1), "yz": ("ax", 1), "rz": ("az", 1)}
PLANES = tuple(POTENTIALS)

Sources = dict[str, tuple[str, int]]  # for psi, bx, by and jz: a role in the file, and a sign


class Layout(NamedTuple):
    plane: str
    swapped: bool  # the arrays have the plane's second axis first
    staggering: str = ""  # a key of STAGGERINGS, where the file does not say
    reason: str = ""  # in words, if it was not the usual choice

    @property
    def order(self) -> str:
        return self.plane[::-1] if self.swapped else self.plane

    def __str__(self) -> str:
        return f"in the {'–'.join(self.plane)} plane, indexed [{', '.join(self.order)}]"


def allowed_layouts(snapshot: Snapshot, options: Reading) -> list[Layout]:
    """List the layouts that fit what the file and the user say, the usual one first."""
    layouts = [
        Layout(plane, swapped)
        for plane in _planes(snapshot, options)
        for swapped in _orders(snapshot, plane, options)
    ]
    if options.order == "auto":
        return layouts
    swapped = options.order[0] > options.order[1]
    if any(snapshot.leader.letters) and "bx" in sources_of(snapshot, layouts[0].plane, options):
        # Axes may be misnamed, and the divergence of B will show whether they are.
        return [it._replace(swapped=swapped) for it in layouts]
    if not (asked := [it for it in layouts if it.swapped == swapped]):
        raise UserError(
            f"{snapshot.where}: its axes show that it is indexed [{', '.join(layouts[0].order)}], "
            f"and --order is {options.order}; leave that out"
        )
    return asked


def sources_of(snapshot: Snapshot, plane: str, options: Reading) -> Sources:
    """Choose the arrays for a plane, or none if they are not there."""
    fields, (potential, sign) = snapshot.fields, POTENTIALS[plane]
    pair = [f"b{letter}" for letter in plane]
    named = [role for role in ("br", *MAGNETIC_ROLES[:3]) if role in options.names]
    if len(named) == 2:
        pair = named
    elif plane == options.plane == "rz" and "br" not in fields:  # as PLUTO's Bx1 and Bx2
        pair = ["bx", "by" if "by" in fields else "bz"]

    found: Sources = {}
    if all(role in fields for role in pair):
        # A ψ beside B may have other units, or be something else of that name.
        found = {"psi": ("psi", 1)} if "psi" in options.names else {}
        found |= {"bx": (pair[0], 1), "by": (pair[1], 1)}
    elif "psi" in fields:
        found = {"psi": ("psi", 1)}
    elif potential in fields or fields.keys() & {"ax", "ay", "az"} == {"az"}:
        found = {"psi": (potential, sign) if potential in fields else ("az", 1)}
    # The names around it suggest whether a Jz is in our own convention.
    has_our_names = all(last_name(fields[it].key) == it for it in (*pair, "jz") if it in fields)
    takes_jz = "jz" in options.names or ("jz" in fields and plane == "xy" and has_our_names)
    return found | {"jz": ("jz", 1)} if found and takes_jz else found


def coordinates(snapshot: Snapshot, plane: str, ghosts: int) -> list[NDArray[Any] | None]:
    """Look up a plane's two coordinates. If the file's two have other letters, they stand in."""
    letters = _varying(snapshot, ghosts)
    return [snapshot.coordinates.get(it) for it in (letters if len(letters) == 2 else plane)]


def _orders(snapshot: Snapshot, plane: str, options: Reading) -> list[bool]:
    """Tell which of as they are (False) and swapped (True) the arrays' axes speak for."""
    first, second = snapshot.leader.letters
    if first and second:
        return [first > second]
    if {first, second} & {*plane}:
        return [first == plane[1] or second == plane[0]]
    taken, ghosts = sources_of(snapshot, plane, options), options.ghosts
    if "bx" in taken:  # on the cells' faces, each component has one more sample along itself
        bx, by = (snapshot.fields[taken[name][0]].values.shape for name in ("bx", "by"))
        if (spare := np.subtract(bx, by).tolist()) in ([1, -1], [-1, 1]):
            return [spare[0] < 0]
    shape, points = snapshot.leader.values.shape, coordinates(snapshot, plane, ghosts)
    fits = {
        swapped: sum(_fit(it, n ^ swapped, shape, ghosts) for n, it in enumerate(points))
        for swapped in (False, True)
    }
    return [swapped for swapped, fit in fits.items() if fit == max(fits.values())]


def _planes(snapshot: Snapshot, options: Reading) -> list[str]:
    said = options.order if options.plane == "auto" and "z" in options.order else options.plane
    letters = {*filter(None, snapshot.leader.letters)} or {*_varying(snapshot, options.ghosts)}
    if said != "auto":
        planes = ["".join(sorted(said))]
    else:
        planes = [it for it in PLANES if letters <= {*it} or letters >= {*it}] or ["xy"]
    if not (found := [it for it in planes if sources_of(snapshot, it, options)]):
        raise UserError(f"{snapshot.where}: {_lacking(snapshot, planes[0])}; {snapshot.holds}")
    if len(letters) > 2:
        return found
    # Without a third axis, planes that would take the same arrays are one.
    taken = [sources_of(snapshot, it, options) | {"jz": ("", 0)} for it in found]
    distinct = [it for n, it in enumerate(found) if taken[n] not in taken[:n]]
    return [it for it in distinct if "bx" in sources_of(snapshot, it, options)] or found[:1]


def _lacking(snapshot: Snapshot, plane: str) -> str:
    magnetic = [it.key for role, it in snapshot.fields.items() if role in MAGNETIC_ROLES]
    pair = " and ".join(f"b{letter}" for letter in plane)
    if len(magnetic) == 1:
        return f"has only one of {pair}, and a field needs both, or psi"
    return (
        f"a field in the {'–'.join(plane)} plane needs {pair}, or psi, and not "
        f"{listed(it.key for it in snapshot.fields.values())}; choose with --plane or --names"
    )


def _varying(snapshot: Snapshot, ghosts: int) -> list[str]:
    """List the coordinates that may be the arrays' axes. A radius counts only with a z."""
    shape, found = snapshot.leader.values.shape, []
    for letter, points in sorted(snapshot.coordinates.items()):
        varies = points.dtype.kind in "fiu" and points.size > 1 and np.ptp(points)
        if varies and (letter in "xy" or any(_fit(points, n, shape, ghosts) for n in (0, 1))):
            found.append(letter)
    return [it for it in found if it != "r" or "z" in found]


def _fit(points: NDArray[Any] | None, axis: int, shape: tuple[int, ...], ghosts: int) -> int:
    """Rate coordinates for an axis: 0 if they do not fit, and more the better they do."""
    if points is None or points.dtype.kind not in "fiu":
        return 0
    if (mesh := np.squeeze(points)).ndim == 2:
        along, across = (np.ptp(mesh, axis=n).max() for n in (axis, 1 - axis))
        return 2 * int(mesh.shape == shape and across < along / 100)
    spare = shape[axis] - points.size
    return 2 if spare in (0, 2 * ghosts) else int(1 in (abs(spare), abs(spare - 2 * ghosts)))


# Where Bx and By lie, in cells from the coordinates: on Yee's grid, or on each cell's upper faces.
STAGGERINGS: dict[str, dict[str, Offset]] = {
    "yee": {"bx": (0, 0.5), "by": (0.5, 0)},
    "upper": {"bx": (0.5, 0), "by": (0, 0.5)},
}

Points = NDArray[Any] | None


def arranged(snapshot: Snapshot, layout: Layout, options: Reading) -> RawFrame:
    where, ghosts = snapshot.where, options.ghosts
    sources = sources_of(snapshot, layout.plane, options)
    slabs = {name: snapshot.fields[role] for name, (role, _) in sources.items()}
    slabs |= {f"@{name}": it for name, it in snapshot.samples.items()}
    slabs = {name: _turned(it, snapshot.leader, layout) for name, it in slabs.items()}
    first = slabs[next(iter(sources))]
    if min(first.values.shape) - 2 * ghosts < raw.SMALLEST_SIDE:
        size = size_name(first.values.shape)
        raise UserError(f"{where}: --ghosts {ghosts} leaves too little of its {size} samples")
    named = coordinates(snapshot, layout.plane, ghosts)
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
