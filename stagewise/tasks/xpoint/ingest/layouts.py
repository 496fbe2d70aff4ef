"""Arranging a snapshot's arrays as a frame that is indexed [x, y].

A layout says in which plane the arrays lie, which axis comes first, and how B is staggered. Where
nothing states that, the divergence of B decides.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

from stagewise.core.console import Question, UserError, listed
from stagewise.tasks.xpoint.field.frame import Array, Grid, rms
from stagewise.tasks.xpoint.ingest.raw import (
    SMALLEST_SIDE,
    UNEVEN,
    Offset,
    RawFrame,
    even_grid,
    raw_frame,
)
from stagewise.tasks.xpoint.ingest.snapshots import Slab, Snapshot
from stagewise.tasks.xpoint.readers.contents import MAGNETIC_ROLES, Axis, last_name, size_name
from stagewise.tasks.xpoint.readers.options import Reading

# The vector potential that is a plane's ψ, and its sign: x × z is −y.
POTENTIALS = {"xy": ("az", 1), "xz": ("ay", -1), "yz": ("ax", 1), "rz": ("az", 1)}
PLANES = tuple(POTENTIALS)

Sources = dict[str, tuple[str, int]]  # for psi, bx, by and jz: a role in the file, and a sign

# Where Bx and By lie, in cells from the coordinates: on Yee's grid, or on each cell's upper faces.
STAGGERINGS: dict[str, dict[str, Offset]] = {
    "yee": {"bx": (0, 0.5), "by": (0.5, 0)},
    "upper": {"bx": (0.5, 0), "by": (0, 0.5)},
}

Points = NDArray[Any] | None  # the coordinates along an axis, as a line or a mesh, if there are any


class Layout(NamedTuple):
    """One way to take a snapshot's arrays."""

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
        return [layout._replace(swapped=swapped) for layout in layouts]
    asked = [layout for layout in layouts if layout.swapped == swapped]
    if not asked:
        raise UserError(
            f"{snapshot.where}: its axes show that it is indexed [{', '.join(layouts[0].order)}], "
            f"and --order is {options.order}; leave that out"
        )
    return asked


def sources_of(snapshot: Snapshot, plane: str, options: Reading) -> Sources:
    """Choose the arrays for a plane, or none if they are not there."""
    fields = snapshot.fields
    potential, sign = POTENTIALS[plane]
    pair = [f"b{letter}" for letter in plane]
    named: list[str] = [role for role in ("br", "bx", "by", "bz") if role in options.names]
    if len(named) == 2:
        pair = named
    elif plane == options.plane == "rz" and "br" not in fields:  # as PLUTO's Bx1 and Bx2
        pair = ["bx", "by" if "by" in fields else "bz"]

    found: Sources = {}
    if all(role in fields for role in pair):
        # A ψ beside B may have other units, or be something else of that name.
        if "psi" in options.names:
            found["psi"] = "psi", 1
        found |= {"bx": (pair[0], 1), "by": (pair[1], 1)}
    elif "psi" in fields:
        found["psi"] = "psi", 1
    elif potential in fields:
        found["psi"] = potential, sign
    elif fields.keys() & {"ax", "ay", "az"} == {"az"}:
        found["psi"] = "az", 1
    else:
        return {}

    # The names around it suggest whether a Jz is in our own convention.
    roles = [role for role in (*pair, "jz") if role in fields]
    has_our_names = all(last_name(fields[role].key) == role for role in roles)
    if "jz" in options.names or ("jz" in fields and plane == "xy" and has_our_names):
        found["jz"] = "jz", 1
    return found


def _coordinates(snapshot: Snapshot, plane: str, ghosts: int) -> list[Points]:
    """Look up a plane's two coordinates. If the file's two have other letters, they stand in."""
    varying = _varying(snapshot, ghosts)
    letters = varying if len(varying) == 2 else list(plane)
    return [snapshot.coordinates.get(letter) for letter in letters]


def _orders(snapshot: Snapshot, plane: str, options: Reading) -> list[bool]:
    """Tell which of as they are (False) and swapped (True) the arrays' axes speak for."""
    first, second = snapshot.leader.letters
    if first and second:
        return [first > second]
    if {first, second} & set(plane):
        return [first == plane[1] or second == plane[0]]

    sources = sources_of(snapshot, plane, options)
    if "bx" in sources:
        bx, by = (snapshot.fields[sources[name][0]] for name in ("bx", "by"))
        if _are_faces(bx, by):
            return [False]
        if _are_faces(by, bx):
            return [True]

    shape, ghosts = snapshot.leader.values.shape, options.ghosts
    x, y = _coordinates(snapshot, plane, ghosts)
    as_they_are = _fit(x, 0, shape, ghosts) + _fit(y, 1, shape, ghosts)
    swapped = _fit(x, 1, shape, ghosts) + _fit(y, 0, shape, ghosts)
    return [False, True] if as_they_are == swapped else [swapped > as_they_are]


def _planes(snapshot: Snapshot, options: Reading) -> list[str]:
    """List the planes that fit the flags and the axes' names, and whose arrays are there."""
    stated = options.order if options.plane == "auto" and "z" in options.order else options.plane
    letters = set(filter(None, snapshot.leader.letters)) or set(_varying(snapshot, options.ghosts))
    if stated != "auto":
        planes = ["".join(sorted(stated))]
    else:
        fitting = [plane for plane in PLANES if letters <= set(plane) or letters >= set(plane)]
        planes = fitting or ["xy"]
    found = [plane for plane in planes if sources_of(snapshot, plane, options)]
    if not found:
        raise UserError(f"{snapshot.where}: {_lacking(snapshot, planes[0])}; {snapshot.holds}")
    if len(letters) > 2:
        return found

    # Without a third axis, planes that would take the same components of B are one.
    by_components: dict[object, str] = {}
    for plane in found:
        sources = sources_of(snapshot, plane, options)
        if "bx" in sources:
            by_components.setdefault((sources["bx"], sources["by"]), plane)
    return list(by_components.values()) or found[:1]


def _lacking(snapshot: Snapshot, plane: str) -> str:
    pair = " and ".join(f"b{letter}" for letter in plane)
    if len(snapshot.fields.keys() & MAGNETIC_ROLES) == 1:
        return f"has only one of {pair}, and a field needs both, or psi"
    return (
        f"a field in the {'–'.join(plane)} plane needs {pair}, or psi, and not "
        f"{listed(slab.key for slab in snapshot.fields.values())}; choose with --plane or --names"
    )


def _varying(snapshot: Snapshot, ghosts: int) -> list[str]:
    """List the coordinates that may be the arrays' axes. A radius counts only with a z."""
    shape = snapshot.leader.values.shape
    found = []
    for letter, points in sorted(snapshot.coordinates.items()):
        if points.dtype.kind not in "fiu" or points.size < 2 or not np.ptp(points):
            continue
        if letter in "xy" or _fit(points, 0, shape, ghosts) or _fit(points, 1, shape, ghosts):
            found.append(letter)
    return [letter for letter in found if letter != "r" or "z" in found]


def _fit(points: Points, axis: int, shape: tuple[int, ...], ghosts: int) -> int:
    """Rate coordinates for an axis: 2 if they fit, 1 if they are one too many or few, else 0."""
    if points is None or points.dtype.kind not in "fiu":
        return 0
    mesh = np.squeeze(points)
    if mesh.ndim == 2:
        along, across = np.ptp(mesh, axis=axis).max(), np.ptp(mesh, axis=1 - axis).max()
        return 2 if mesh.shape == shape and across < along / 100 else 0
    spare = shape[axis] - points.size
    if spare in (0, 2 * ghosts):
        return 2
    return 1 if 1 in (abs(spare), abs(spare - 2 * ghosts)) else 0


def arranged(snapshot: Snapshot, layout: Layout, options: Reading) -> RawFrame:
    """Take a snapshot's arrays by this layout, indexed [x, y] and without their ghost cells."""
    where, ghosts = snapshot.where, options.ghosts
    sources = sources_of(snapshot, layout.plane, options)
    slabs = {name: snapshot.fields[role] for name, (role, _) in sources.items()}
    slabs |= {f"@{name}": slab for name, slab in snapshot.samples.items()}
    slabs = {name: _turned(slab, snapshot.leader, layout) for name, slab in slabs.items()}

    first = slabs[next(iter(sources))]
    if min(first.values.shape) - 2 * ghosts < SMALLEST_SIDE:
        size = size_name(first.values.shape)
        raise UserError(f"{where}: --ghosts {ghosts} leaves too little of its {size} samples")
    points = _inner_coordinates(snapshot, first, layout, ghosts)
    slabs = {name: _without_ghosts(slab, ghosts) for name, slab in slabs.items()}

    offsets: dict[str, Offset] = {}
    has_faces = "bx" in slabs and _are_faces(slabs["bx"], slabs["by"])
    if all(axis.points is not None for slab in slabs.values() for axis in slab.axes):
        slabs, points, offsets = _on_one_grid(where, slabs)
    elif has_faces:
        slabs = _at_centres(slabs)
    is_staggered = has_faces or "bx" in offsets or "by" in offsets
    if layout.staggering and "bx" in slabs and not is_staggered:
        offsets |= STAGGERINGS[layout.staggering]
        is_staggered = True

    fields = {}
    for name, (_, sign) in sources.items():
        fields[name] = slabs[name].values if sign > 0 else -1.0 * slabs[name].values
    samples = {name: slabs[f"@{name}"].values for name in snapshot.samples}
    frame = raw_frame(where, fields, samples, points, layout.plane)

    taken = " and ".join(slabs[name].key for name in sources if name != "jz")
    reading = f"{snapshot.kind}, {taken} {layout}{layout.reason}"
    if is_staggered:
        reading += ", staggered"
    if ghosts:
        reading += f", without {ghosts} ghost cells a side"
    return replace(
        frame, time=snapshot.time, subcells=snapshot.subcells, offsets=offsets, reading=reading
    )


def _turned(slab: Slab, leader: Slab, layout: Layout) -> Slab:
    """Put the plane's first axis first, also in an array that has the leader's axes reversed."""
    is_reversed = all(slab.letters) and slab.letters == leader.letters[::-1] != leader.letters
    if is_reversed != layout.swapped:
        slab = Slab(slab.key, slab.values.T, slab.axes[::-1])
    first, second = slab.letters
    nx, ny = slab.values.shape
    if first > second > "" and nx == ny:  # misnamed; in a square, coordinates go with their names
        return slab._replace(axes=slab.axes[::-1])
    return slab


def _inner_coordinates(snapshot: Snapshot, slab: Slab, layout: Layout, ghosts: int) -> list[Points]:
    """Take an array's own coordinates, or else the file's, without those of ghost cells."""
    named = _coordinates(snapshot, layout.plane, ghosts)
    found = []
    for axis, of_file, size in zip(slab.axes, named, slab.values.shape, strict=True):
        if axis.points is not None:
            found.append(_inside(axis.points, False, size, ghosts))
        else:
            found.append(_inside(of_file, layout.swapped, size, ghosts))
    return found


def _inside(points: Points, swapped: bool, size: int, ghosts: int) -> Points:
    if points is None:
        return None
    points, inner = np.squeeze(points), slice(ghosts, -ghosts or None)
    if points.ndim == 2:
        return (points.T if swapped else points)[inner, inner]
    return points[inner] if points.ndim == 1 and len(points) >= size - (ghosts > 1) else points


def _without_ghosts(slab: Slab, ghosts: int) -> Slab:
    inner = slice(ghosts, -ghosts or None)
    axes = [Axis(name, None if points is None else points[inner]) for name, points in slab.axes]
    return Slab(slab.key, slab.values[inner, inner], tuple(axes))


def _are_faces(bx: Slab, by: Slab) -> bool:
    """Tell whether each component has one more sample along itself, as on the cells' faces."""
    return np.subtract(bx.values.shape, by.values.shape).tolist() == [1, -1]


def _at_centres(slabs: dict[str, Slab]) -> dict[str, Slab]:
    """Average what lies on the cells' faces or corners."""
    faces_x, faces_y = slabs["bx"].values.shape[0], slabs["by"].values.shape[1]
    centred = {}
    for name, slab in slabs.items():
        values = slab.values
        if values.shape[0] == faces_x:
            values = values[1:] / 2 + values[:-1] / 2
        if values.shape[1] == faces_y:
            values = values[:, 1:] / 2 + values[:, :-1] / 2
        centred[name] = slab._replace(values=values)
    return centred


def _on_one_grid(
    where: str, slabs: dict[str, Slab]
) -> tuple[dict[str, Slab], list[Points], dict[str, Offset]]:
    """Place arrays that each have coordinates of their own on the grid of B's lowest ones."""
    grids = {}
    for name, slab in slabs.items():
        points = [axis.points for axis in slab.axes]
        grids[name] = even_grid(where, slab.values.shape, points, slab.letters)
    leading = [grids["bx"], grids["by"]] if "bx" in slabs else [grids["psi"]]
    spacing = np.array(leading[0].spacing)
    origin = np.min([grid.origin / spacing for grid in leading], axis=0) * spacing
    nx, ny = np.min([grid.shape for grid in leading], axis=0).tolist()
    common = Grid((nx, ny), tuple(origin), leading[0].spacing)

    offsets = {}
    for name, grid in grids.items():
        start, end = common.indices(grid.coordinates(np.array([(0, 0), (nx, ny)])))
        is_stretched = max(abs(end - start - (nx, ny))) > UNEVEN
        has_other_size = not set(np.subtract(grid.shape, common.shape)) <= {0, 1}
        if max(abs(start)) >= 1 or is_stretched or has_other_size:
            raise UserError(
                f"{where}: {slabs[name].key} is {grid}, but the field is {common}; both must be "
                "on one grid"
            )
        if max(abs(start)) > UNEVEN:
            offsets[name] = tuple(start.round(2).tolist())
    cut = {name: slab._replace(values=slab.values[:nx, :ny]) for name, slab in slabs.items()}
    return cut, [common.axis(0), common.axis(1)], offsets


CLEARLY = 2.0  # times less divergence, for a layout to be the better
NEGLIGIBLE = 1e-3  # divergence, as a share of all the slopes of B
NOTABLE = 0.02  # with less, only another plane could fit better
MOST_SAMPLES = 128  # along an axis; more are averaged, which also takes off noise
MOST_CELLS = 2**22  # of a larger frame, the later checks look at the middle
SMOOTHING = 1.0  # samples


def settle_layout(snapshots: Sequence[Snapshot], options: Reading) -> Layout:
    """Choose a layout for snapshots of one kind, or ask if they do not show how they are meant."""

    def frames_by(layout: Layout) -> list[RawFrame]:
        return [arranged(snapshot, layout, options) for snapshot in snapshots]

    first = snapshots[0]
    allowed = allowed_layouts(first, options)
    usual = allowed[0]
    frames = frames_by(usual)
    if "bx" not in frames[0].fields:
        _require_one_layout_of_flux(first, frames, allowed)
        return usual

    misfits = {usual: _misfit(frames)}
    frames = list(map(_middle, frames))
    for other in _other_layouts(first, allowed, options):
        if other.plane == usual.plane and misfits[usual] < NOTABLE:
            continue
        with suppress(UserError):  # its arrays or coordinates do not fit
            misfits[other] = _misfit(frames_by(other))

    allowed = [layout for layout in allowed if layout in misfits]
    best = min(allowed, key=misfits.__getitem__)
    chosen = best if CLEARLY * misfits[best] < misfits[usual] else usual
    close = [layout for layout in allowed if misfits[layout] < CLEARLY * misfits[chosen]]
    _require_one_plane(f"{first.where}: B fits several planes", close)

    if chosen != usual:
        frames = [_middle(arranged(snapshot, chosen, options)) for snapshot in snapshots]
    is_insisted_on = "auto" not in (options.plane, options.order) and options.names
    if not is_insisted_on:
        _require_least_divergence(first, frames, chosen, misfits, options)
    reason = " (by the divergence of B)" if chosen != usual else ""
    return chosen._replace(staggering=_staggering(frames, options), reason=reason)


def _require_one_plane(cause: str, layouts: Sequence[Layout]) -> None:
    planes = sorted({layout.plane for layout in layouts})
    if len(planes) > 1:
        answers = {f"the {'–'.join(plane)} plane": f"--plane {plane}" for plane in planes}
        raise Question(cause, answers)


def _require_one_layout_of_flux(
    snapshot: Snapshot, frames: Sequence[RawFrame], allowed: Sequence[Layout]
) -> None:
    """Ask what ψ alone cannot show: its plane, or which axis of a square comes first."""
    where = snapshot.where
    nx, ny = frames[0].grid.shape
    _require_one_plane(f"{where}: has three axes, and its ψ does not show their plane", allowed)
    fluxes = [frame.fields["psi"] for frame in frames]
    is_symmetric = all(np.array_equal(psi, psi.T) for psi in fluxes)
    if len(allowed) > 1 and nx == ny and not is_symmetric and not snapshot.is_indexed_xy:
        a, b = list(allowed[0].plane)
        raise Question(
            f"{where}: {snapshot.leader.key} is {nx}×{ny}, and nothing shows which axis is first",
            {
                f"indexed [{a}, {b}]": f"--order {a}{b}",
                f"indexed [{b}, {a}], as from meshgrid or Fortran": f"--order {b}{a}",
            },
        )


def _middle(frame: RawFrame) -> RawFrame:
    """Cut a large frame down to its middle rows, so that the rest of it can be let go."""
    (nx, ny), (x0, y0) = frame.grid.shape, frame.grid.origin
    start = (nx - max(MOST_CELLS // ny, MOST_SAMPLES)) // 2
    if start <= 0:
        return frame
    fields = {name: values[start:-start].copy() for name, values in frame.fields.items()}
    origin = x0 + start * frame.grid.spacing[0], y0
    grid = replace(frame.grid, shape=(nx - 2 * start, ny), origin=origin)
    return replace(frame, fields=fields, samples={}, grid=grid, masked=None)


def _require_least_divergence(
    snapshot: Snapshot,
    frames: Sequence[RawFrame],
    chosen: Layout,
    misfits: dict[Layout, float],
    options: Reading,
) -> None:
    """Ask if B has clearly less divergence in another way than the file or a flag states."""
    taken = sources_of(snapshot, chosen.plane, options)
    bx, by = (snapshot.fields[taken[name][0]].key for name in ("bx", "by"))
    answers = {
        f"the arrays are {other}": f"--plane {other.plane} --order {other.order}"
        for other, misfit in misfits.items()
        if CLEARLY * misfit < misfits[chosen]
    }
    misfit = _misfit(frames)
    if misfit > NOTABLE and CLEARLY * _misfit([_exchanged(frame) for frame in frames]) < misfit:
        answers["the two components are exchanged"] = f"--names {_names(by, bx, options)}"
    may_be_radius = chosen.plane != "rz" and frames[0].grid.axis(0).min() >= 0
    is_doubtful = misfit > NOTABLE and may_be_radius and options.plane == "auto"
    if is_doubtful and CLEARLY * _misfit([_times_radius(frame) for frame in frames]) < misfit:
        answers["the first axis is a radius"] = "--plane rz"
    if answers:
        stated = f"--plane {chosen.plane} --order {chosen.order} --names {_names(bx, by, options)}"
        raise Question(
            f"{snapshot.where}: {bx} and {by} {chosen}, have a divergence, which B cannot have",
            answers | {"they are right as they are": stated},
        )


def _names(bx: str, by: str, options: Reading) -> str:
    """Write the value of --names for these two components, with the user's other names."""
    others = {role: key for role, key in options.names.items() if role not in MAGNETIC_ROLES}
    return ",".join(f"{role}={key}" for role, key in ({"bx": bx, "by": by} | others).items())


def _exchanged(frame: RawFrame) -> RawFrame:
    return replace(frame, fields={"bx": frame.fields["by"], "by": frame.fields["bx"]})


def _times_radius(frame: RawFrame) -> RawFrame:
    radius = frame.grid.axis(0)[:, None]
    return replace(frame, fields={name: frame.fields[name] * radius for name in ("bx", "by")})


def _other_layouts(snapshot: Snapshot, allowed: list[Layout], options: Reading) -> list[Layout]:
    """List the layouts that differ from the usual one in arrays or order, the allowed first."""
    every = [Layout(plane, swapped) for plane in PLANES for swapped in (False, True)]
    distinct: dict[object, Layout] = {}
    for layout in allowed + every:
        sources = sources_of(snapshot, layout.plane, options)
        if "bx" in sources:
            distinct.setdefault((sources["bx"], sources["by"], layout.swapped), layout)
    return list(distinct.values())[1:]


def _misfit(frames: Sequence[RawFrame]) -> float:
    """Measure the divergence of the smoothed B, as a share of all its slopes."""
    divergence, slopes = 0.0, np.zeros(2)
    for frame in frames:
        block = [max(1, size // MOST_SAMPLES) for size in frame.grid.shape]
        steps = np.multiply(frame.grid.spacing, block)
        of_bx = np.gradient(_smoothed(frame.fields["bx"], block), *steps)
        of_by = np.gradient(_smoothed(frame.fields["by"], block), *steps)
        divergence += rms(of_bx[0] + of_by[1]) ** 2
        slopes += rms(*of_bx) ** 2, rms(*of_by) ** 2
    if slopes.min() <= 1e-20 * slopes.max():
        return 1.0  # a uniform component, as a guide field, has no nulls to speak for it
    return float(np.sqrt(divergence / slopes.sum())) + NEGLIGIBLE


def _smoothed(values: Array, block: list[int]) -> Array:
    """Average blocks of samples, blur them, and cut off the rim, where the blur is one-sided."""
    height, width = block
    nx, ny = values.shape[0] // height, values.shape[1] // width
    rows = values[: nx * height, : ny * width].reshape(nx, height, -1).mean(axis=1)
    means = rows.reshape(nx, ny, width) @ np.full(width, 1 / width)
    rim = min(2, (min(nx, ny) - 2) // 2)
    return gaussian_filter(means, SMOOTHING)[rim : nx - rim, rim : ny - rim]


def _staggering(frames: Sequence[RawFrame], options: Reading) -> str:
    """Tell how B is staggered, if the file does not say and it is.

    On a staggered grid, the flux out of every cell is nil if it is summed the right way.
    """
    if frames[0].offsets.keys() & {"bx", "by"} or frames[0].subcells > 1:
        return ""
    sums = np.zeros(4)
    for frame in frames:
        dx, dy = frame.grid.spacing
        across = np.diff(frame.fields["bx"], axis=0) / dx
        along = np.diff(frame.fields["by"], axis=1) / dy
        lower, upper = across[:, :-1] + along[:-1], across[:, 1:] + along[1:]
        sums += rms(lower), rms(upper), rms(lower + upper) / 2, rms(across, along)
    yee, on_upper, together = sums[:3] + NEGLIGIBLE * sums[3]
    if options.staggered or CLEARLY**2 * min(yee, on_upper) < together:
        return "upper" if CLEARLY * on_upper < yee else "yee"
    return ""
