"""Choosing a run's plane, order and staggering by the divergence of B, if nothing states them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

from stagewise.core.console import Question, UserError
from stagewise.tasks.xpoint.field.frame import Array
from stagewise.tasks.xpoint.field.physics import rms
from stagewise.tasks.xpoint.ingest.layouts import (
    PLANES,
    Layout,
    allowed_layouts,
    arranged,
    sources_of,
)
from stagewise.tasks.xpoint.ingest.raw import RawFrame
from stagewise.tasks.xpoint.ingest.snapshots import Snapshot
from stagewise.tasks.xpoint.readers.contents import MAGNETIC_ROLES
from stagewise.tasks.xpoint.readers.options import Reading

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
