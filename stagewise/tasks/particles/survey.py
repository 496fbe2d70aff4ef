"""What the particles show of their box: finding it from train, and whether others fit in it."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stagewise.core.console import Question, note
from stagewise.tasks.particles.box import AXES, MARGIN, Array, Box, format_bounds, format_vector
from stagewise.tasks.particles.checks import ABRUPT
from stagewise.tasks.particles.convert import Convert
from stagewise.tasks.particles.metadata import Metadata
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Trajectory

FAR = 0.5  # of the box's longest side: no particle so far beyond a wall belongs in it
FILLED = 0.8  # of a period, which the particles of a bulk span in every frame


class Survey:
    """What trajectories show of their box, by axis.

    `jumps` is the usual length of the longest abrupt jumps, or 0. `jolts` is the largest
    acceleration far below that, which is how well one jump tells a period. `extents` is
    [axis, (least, most)] of what the particles span in one frame.
    """

    def __init__(self, trajectories: Iterable[Trajectory]) -> None:
        lowest, highest, extents, jolts = [], [], [], []
        jumps: list[list[Array]] = []  # [trajectory, axis]
        for trajectory in trajectories:
            frames = trajectory.frames()
            lows, highs = frames.min(axis=1), frames.max(axis=1)
            lowest.append(lows.min(axis=0))
            highest.append(highs.max(axis=0))
            extents += [(highs - lows).min(axis=0), (highs - lows).max(axis=0)]
            lengths, largest_jolts = zip(*map(_jumps, frames.T), strict=True)
            jumps.append(list(lengths))
            jolts.append(largest_jolts)
        self.lowest, self.highest = np.min(lowest, axis=0), np.max(highest, axis=0)
        self.spans, self.jolts = self.highest - self.lowest, np.max(jolts, axis=0)
        self.extents = np.column_stack([np.min(extents, axis=0), np.max(extents, axis=0)])
        by_axis = (np.concatenate(lengths) for lengths in zip(*jumps, strict=True))
        self.jumps = np.array([np.median(_longest(lengths)) for lengths in by_axis])

    def jumps_are(self, periods: Array) -> NDArray[np.bool_]:
        return abs(self.jumps - periods) <= 2 * self.jolts + 1e-5 * periods


def _jumps(coordinates: Array) -> tuple[Array, float]:
    """Measure the longest abrupt jumps in [particle, step], and the largest jolt far below them."""
    steps = np.diff(coordinates)
    changes = abs(np.diff(steps))  # at a wrap, the period
    lengths = _longest(changes[abs(steps[:, 1:]) > ABRUPT * abs(steps[:, :-1])])
    return lengths, changes.max(where=changes < lengths.max() / 2, initial=0)


def _longest(lengths: Array) -> Array:
    """Keep those within a tenth of the longest, or give a single 0."""
    return lengths[lengths >= 0.9 * lengths.max()] if len(lengths) else np.zeros(1)


def misfit(trajectory: Trajectory, scene: Scene) -> str | None:
    """Say how a trajectory's particles show that the box which it would get is not theirs."""
    box, survey, is_stated = scene.box_of(trajectory), Survey([trajectory]), bool(trajectory.box)
    leeway = FAR * box.longest_side if scene.leeway is None else scene.leeway
    if is_stated:
        leeway = max(leeway, FAR * box.longest_side)
    if box.overshoot(np.array([survey.lowest, survey.highest])) > leeway:
        extent = format_bounds(np.column_stack([survey.lowest, survey.highest]))
        return f"particles span {extent}, far outside the walls"

    sizes = box.upper - box.lower
    jumped = (survey.jumps > survey.spans / 2) & (survey.jumps > sizes / 4)
    is_put_back = scene.puts_back & ~box.periodic
    unexplained = jumped & ~(box.periodic & survey.jumps_are(sizes)) & ~is_put_back
    unexplained &= box.periodic | (survey.jumps > sizes / 2)
    if unexplained.any():
        axis = unexplained.argmax()
        return f"particles jump by {survey.jumps[axis]:.4g} in {AXES[axis]}, which is no period"
    return None if is_stated else _other_period(trajectory.frame(0), scene)


def _other_period(frame: Array, scene: Scene) -> str | None:
    """Compare a frame's extent along the periodic axes with train's, as no particle may wrap."""
    box, low, high = scene.box, frame.min(axis=0), frame.max(axis=0)
    for axis in np.flatnonzero(box.periodic):
        period, span = box.periods[axis], high[axis] - low[axis]
        least, most = scene.extents[axis] if scene.extents else (0, (1 + MARGIN) * period)
        if most > (1 + FAR) * period:  # train is unwrapped, so the extent says nothing
            continue
        outside = max(box.lower[axis] - low[axis], high[axis] - box.upper[axis])
        is_larger = span > max(most, period) + MARGIN / 2 * period or outside > FAR / 2 * period
        by_chance = 10 / len(frame)  # the gap that so few particles may leave
        is_smaller = least > FILLED * period and span < least * (1 - MARGIN - by_chance)
        if is_larger or is_smaller:
            extent = format_vector([low[axis], high[axis]])
            return f"particles span {extent} in {AXES[axis]}, unlike a period of {period:.4g}"
    return None


def find_box(survey: Survey, settings: Convert, metadata: Metadata) -> Box:
    """Take the box from the parameters, else from metadata.json, and else from train."""
    jumps, spans, dim = survey.jumps, survey.spans, len(survey.spans)
    bounds = metadata.bounds(dim) if settings.bounds is None else settings.by_axis("bounds", dim)
    sizes = spans if bounds is None else bounds[:, 1] - bounds[:, 0]
    wraps = (jumps > spans / 2) & (jumps > (1 - 2 * MARGIN) * sizes)

    stated = settings.by_axis("periodic", dim)
    if stated is None:
        stated = metadata.periodic(dim)
    if stated is None:
        for axis in np.flatnonzero(wraps):
            note(f"particles jump across the box in {AXES[axis]}, so it is taken as periodic")
    periodic = wraps if stated is None else stated.astype(bool)

    is_period = wraps & ((bounds is None) | survey.jumps_are(sizes))
    wrong_period = periodic & (jumps > spans / 2) & ~is_period
    through_walls = ~periodic & (jumps > sizes / 2) & (settings.periodic is None)
    if (unexplained := wrong_period | through_walls).any():
        axis, closed = unexplained.argmax(), periodic.tolist()
        closed[axis] = False
        raise Question(
            f"{settings.source}: particles jump by {jumps[axis]:.3g} in {AXES[axis]}, which is no "
            "period of the box. Say which is true in params.yaml:",
            {
                "the axis is periodic": "convert.bounds, one period wide, and convert.periodic",
                "they leave and are put back": f"convert.periodic: {json.dumps(closed)}",
            },
        )

    if bounds is None:
        lengths = np.where(periodic & wraps, jumps, spans)
        lengths = np.where(lengths > 0, lengths, spans.max())
        # A solver may wrap only now and then, so particles lie a little beyond both sides.
        lower = survey.lowest + np.maximum(spans - lengths, 0) / 2
        bounds = np.column_stack([lower, lower + lengths])
        shown = ", ".join(map(format_vector, bounds))
        note(f"no bounds are given, so they are the data's: {shown}")
    elif settings.bounds is None:
        ask_about_escapes(Box(bounds, periodic), survey, metadata.path)
    return Box(bounds.tolist(), periodic.tolist())


def ask_about_escapes(box: Box, survey: Survey, source: Path) -> None:
    """Stop if particles lie beyond the walls that `source` states."""
    bounds, (lower, upper) = box.bounds, box.walls.T
    overshoot = np.maximum(lower - survey.lowest, survey.highest - upper)
    escapes = (overshoot > MARGIN * (box.upper - box.lower)) & (survey.spans > 0)
    if not escapes.any():
        return
    axis = int(escapes.argmax())
    ends = np.column_stack([survey.lowest, survey.highest])
    extent = np.where(box.periodic[:, None], bounds, ends).tolist()
    raise Question(
        f"{source}: the bounds in {AXES[axis]} are {format_vector(bounds[axis])}, but particles "
        f"span {format_vector(extent[axis])}. Say which is true in params.yaml:",
        {
            "particles escape through the walls": f"convert.bounds: {bounds.tolist()}",
            "the walls are where the particles end": f"convert.bounds: {extent}",
        },
    )
