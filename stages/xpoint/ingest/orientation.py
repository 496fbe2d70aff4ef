"""Choosing a run's plane, order and staggering by the divergence of B, if nothing states them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from scipy.ndimage import gaussian_filter

from stages.console import UserError, warn
from stages.xpoint.field.frame import Array
from stages.xpoint.field.physics import field_from_flux, rms
from stages.xpoint.ingest.arranging import arranged
from stages.xpoint.ingest.layouts import PLANES, Layout, allowed_layouts, sources
from stages.xpoint.ingest.options import Reading
from stages.xpoint.ingest.raw import RawFrame
from stages.xpoint.ingest.snapshots import Snapshot

CLEARLY = 2.0  # times less divergence, for a layout to be the better
NEGLIGIBLE = 1e-3  # divergence, as a share of all the slopes of B
NOTABLE = 0.02  # with less, only another plane could fit better
MOST_SAMPLES = 128  # along an axis; more are averaged, which also takes off noise
MOST_CELLS = 2**22  # of a larger frame, the later checks look at the middle
SMOOTHING = 1.0  # samples


def settle_layout(snapshots: Sequence[Snapshot], options: Reading) -> Layout:
    """Choose for snapshots of one kind. Say so if it is not the usual way, or if it is in doubt."""
    where, allowed = snapshots[0].where, allowed_layouts(snapshots[0], options)
    usual = allowed[0]
    frames = [arranged(it, usual, options) for it in snapshots]
    if "bx" not in frames[0].fields:
        if len({it.plane for it in allowed}) > 1:
            warn(f"{where}: has three axes, and is read {usual}; for another plane, give --plane")
        return usual

    misfits = {usual: _misfit(frames)}
    frames = list(map(_middle, frames))
    for other in _others(snapshots[0], allowed, options):
        if other.plane == usual.plane and misfits[usual] < NOTABLE:
            continue
        with suppress(UserError):  # its arrays or coordinates do not fit
            misfits[other] = _misfit([arranged(it, other, options) for it in snapshots])
    allowed = [it for it in allowed if it in misfits]
    best, overall = min(allowed, key=misfits.__getitem__), min(misfits, key=misfits.__getitem__)
    chosen = best if CLEARLY * misfits[best] < misfits[usual] else usual
    close = (it for it in allowed if misfits[it] < CLEARLY * misfits[chosen])
    rivals = " or ".join(sorted({it.plane for it in close} - {chosen.plane}))
    flags = f"--plane {overall.plane} --order {overall.order}"
    if rivals and chosen != usual:
        raise UserError(f"{where}: B fits the plane {chosen.plane}, or {rivals}; give --plane")
    if CLEARLY * misfits[overall] < misfits[chosen]:
        warn(
            f"{where}: is read {chosen}, as stated, but B is free of divergence only {overall}; "
            f"if that is right, give {flags}, or mend the names of its axes"
        )
    elif rivals:
        warn(f"{where}: is read {chosen}, but B fits the plane {rivals} as well; give --plane")
    elif chosen != usual:
        flags = f"--plane {chosen.plane} --order {chosen.order}"
        warn(f"{where}: is read {chosen}, as only so is B free of divergence; {flags} says so")
        frames = [_middle(arranged(it, chosen, options)) for it in snapshots]
    else:
        _check_components(where, frames)
    reason = " (by the divergence of B)" if chosen != usual else ""
    return chosen._replace(staggering=_staggering(where, frames, options), reason=reason)


def _middle(frame: RawFrame) -> RawFrame:
    """Cut a large frame down to its middle rows, so that the rest of it can be let go."""
    (nx, ny), (x0, y0) = frame.grid.shape, frame.grid.origin
    if (start := (nx - max(MOST_CELLS // ny, MOST_SAMPLES)) // 2) <= 0:
        return frame
    fields = {name: values[start:-start].copy() for name, values in frame.fields.items()}
    origin = x0 + start * frame.grid.spacing[0], y0
    grid = replace(frame.grid, shape=(nx - 2 * start, ny), origin=origin)
    return replace(frame, fields=fields, samples={}, grid=grid, masked=None)


def _check_components(where: str, frames: Sequence[RawFrame]) -> None:
    """Warn if B would fit in a way that no layout covers, or if a ψ beside it is not its own."""
    misfit = _misfit(frames)

    def fits(change: Callable[[RawFrame, Array, Array], tuple[Array, Array]]) -> bool:
        pairs = (change(it, it.fields["bx"], it.fields["by"]) for it in frames)
        changed = [
            replace(it, fields={"bx": a, "by": b}) for it, (a, b) in zip(frames, pairs, strict=True)
        ]
        return CLEARLY * _misfit(changed) < misfit

    def times_radius(frame: RawFrame, bx: Array, by: Array) -> tuple[Array, Array]:
        return bx * frame.grid.axis(0)[:, None], by * frame.grid.axis(0)[:, None]

    if misfit > NOTABLE and fits(lambda _, bx, by: (by, bx)):
        warn(
            f"{where}: B is free of divergence only with its two components exchanged; see --names"
        )
    elif misfit > NOTABLE and frames[0].grid.axis(0).min() > 0 and fits(times_radius):
        warn(f"{where}: B is free of divergence only if x is a radius; if so, give --plane rz")
    if "psi" in (last := frames[-1]).fields:
        given = np.stack([last.fields["bx"], last.fields["by"]])
        if rms(field_from_flux(last.fields["psi"], last.grid) - given) > rms(given) / 2:
            warn(f"{where}: its psi is not the flux of its B; for B alone, give --names bx,by")


def _others(snapshot: Snapshot, allowed: list[Layout], options: Reading) -> list[Layout]:
    """List the layouts that differ from the usual one in arrays or order, the allowed first."""
    distinct: dict[object, Layout] = {}
    for it in (*allowed, *(Layout(plane, swap) for plane in PLANES for swap in (False, True))):
        if "bx" in (taken := sources(snapshot, it.plane, options)):
            distinct.setdefault((taken["bx"], taken["by"], it.swapped), it)
    return [*distinct.values()][1:]


def _misfit(frames: Sequence[RawFrame]) -> float:
    """Measure the divergence of the smoothed B, as a share of all its slopes."""
    divergence, slopes = 0.0, np.zeros(2)
    for frame in frames:
        blocks = [max(1, size // MOST_SAMPLES) for size in frame.grid.shape]
        steps = np.multiply(frame.grid.spacing, blocks)
        bx, by = (np.gradient(_smoothed(frame, it, blocks), *steps) for it in ("bx", "by"))
        divergence += rms(bx[0] + by[1]) ** 2
        slopes += rms(*bx) ** 2, rms(*by) ** 2
    if slopes.min() <= 1e-20 * slopes.max():
        return 1.0  # a uniform component, as a guide field, has no nulls to speak for it
    return float(np.sqrt(divergence / slopes.sum())) + NEGLIGIBLE


def _smoothed(frame: RawFrame, name: str, blocks: list[int]) -> Array:
    values, (a, b) = frame.fields[name], blocks
    nx, ny = len(values) // a, values.shape[1] // b
    rows = values[: nx * a, : ny * b].reshape(nx, a, -1).mean(axis=1)
    means = rows.reshape(nx, ny, b) @ np.full(b, 1 / b)
    rim = min(2, (min(nx, ny) - 2) // 2)
    return gaussian_filter(means, SMOOTHING)[rim : nx - rim, rim : ny - rim]


def _staggering(where: str, frames: Sequence[RawFrame], options: Reading) -> str:
    """On a staggered grid, the flux out of every cell is nil if it is summed the right way."""
    if frames[0].offsets.keys() & {"bx", "by"} or frames[0].subcells > 1:
        return ""
    sums = np.zeros(4)
    for frame in frames:
        (dx, dy), bx, by = frame.grid.spacing, frame.fields["bx"], frame.fields["by"]
        across, along = np.diff(bx, axis=0) / dx, np.diff(by, axis=1) / dy
        lower, upper = across[:, :-1] + along[:-1], across[:, 1:] + along[1:]
        sums += rms(lower), rms(upper), rms(lower + upper) / 2, rms(across, along)
    yee, on_upper, together = sums[:3] + NEGLIGIBLE * sums[3]
    if options.staggered:
        return "upper" if CLEARLY * on_upper < yee else "yee"
    if CLEARLY**2 * min(yee, on_upper) < together:
        warn(f"{where}: B is free of divergence only on the cells' faces; try --staggered")
    return ""
