"""Finding the box that the training trajectories move in."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from stagewise.core.console import Question, UserError, note, warn
from stagewise.tasks.particles.dataset.scene import Box, shown
from stagewise.tasks.particles.dataset.trajectory import AXES, Array, Trajectory
from stagewise.tasks.particles.ingest.metadata import Metadata
from stagewise.tasks.particles.ingest.source import Convert

MARGIN = 0.05  # of the box: solvers let particles sink a little into a wall
FAR = 0.5  # of the box
ABRUPT = 5  # a wrap is this many times as long as the step before it


def find_box(train: Iterable[Trajectory], settings: Convert, metadata: Metadata) -> Box:
    """Take the box from the parameters, else from metadata.json, and else from train."""
    lowest, highest, jumps, jolts = _survey(train)
    dim, spans = len(lowest), highest - lowest
    bounds = _given(settings.bounds, "bounds", dim)
    if bounds is None:
        bounds = metadata.numbers("bounds", dim, 2)
        if bounds is not None and (bounds[:, 0] >= bounds[:, 1]).any():
            metadata.distrust("bounds", "each must be [lower, upper]")
            bounds = None
    sizes = spans if bounds is None else bounds[:, 1] - bounds[:, 0]
    wraps = (jumps > spans / 2) & (jumps > (1 - MARGIN) * sizes)

    stated = _given(settings.periodic, "periodic", dim)
    if stated is None:
        stated = metadata.periodic(dim)
    periodic = wraps if stated is None else stated.astype(bool)
    if stated is None:
        for axis in np.flatnonzero(wraps):
            note(f"particles jump across the box in {AXES[axis]}, so it is taken as periodic")
    fits = wraps & ((bounds is None) | (abs(jumps - sizes) <= 2 * jolts + 1e-5 * sizes))
    unexplained = np.where(periodic, (jumps > spans / 2) & ~fits, jumps > sizes / 2)
    for axis in np.flatnonzero(unexplained & (periodic | (settings.periodic is None))):
        closed = json.dumps((periodic & (np.arange(dim) != axis)).tolist())
        raise Question(
            f"{settings.source}: particles jump by {jumps[axis]:.3g} in {AXES[axis]}, which is no "
            "period of the box. Say which is true in params.yaml:",
            {
                "the axis is periodic": "convert.bounds, one period wide, and convert.periodic",
                "they leave and are put back": f"convert.periodic: {closed}",
            },
        )

    if bounds is None:
        lengths = np.where(periodic & wraps, np.maximum(jumps, spans), spans)
        bounds = np.column_stack([lowest, lowest + np.where(lengths > 0, lengths, spans.max())])
        note(f"no bounds are given, so they are the data's: {', '.join(map(shown, bounds))}")
    beyond = np.maximum(bounds[:, 0] - lowest, highest - bounds[:, 1]) > MARGIN * sizes
    for axis in np.flatnonzero(beyond & ~periodic & (spans > 0) & (settings.bounds is None)):
        extent = np.column_stack([lowest, highest]).tolist()
        raise Question(
            f"{metadata.path}: the bounds in {AXES[axis]} are {shown(bounds[axis])}, but particles "
            f"span {shown(extent[axis])}. Say which is true in params.yaml:",
            {
                "particles escape through the walls": f"convert.bounds: {bounds.tolist()}",
                "the walls are where the particles end": f"convert.bounds: {extent}",
            },
        )
    return Box(bounds.tolist(), periodic.tolist())


def _given(values: list[Any] | None, key: str, dim: int) -> Array | None:
    if values is not None and len(values) != dim:
        raise UserError(f"params.yaml: convert.{key} has {len(values)} axes, and the data {dim}")
    return None if values is None else np.array(values, float)


def check_inside(where: object, trajectories: Iterable[Trajectory], box: Box) -> None:
    """Warn of the first trajectory that cannot belong in train's box."""
    size = (box.upper - box.lower).max()
    for it in trajectories:
        frames = it.frames()
        if (box.to_walls(frames.reshape(-1, frames.shape[2])) < -FAR * size).any():
            cause = "lie far outside"
        elif (abs(box.velocities(frames)) > size / 2).any():
            cause = "jump across"
        else:
            continue
        warn(f"{where}: in {it.name}, particles {cause} the box; check its units and the bounds")
        return


def _survey(train: Iterable[Trajectory]) -> tuple[Array, Array, Array, Array]:
    """Find by axis the lowest and highest position, the longest abrupt jump or 0, and the largest
    acceleration that is far smaller than that, which is how well it tells a period."""
    found = []
    for trajectory in train:
        frames = trajectory.frames()
        steps = np.diff(frames, axis=0)
        changes = abs(np.diff(steps, axis=0))  # at a wrap, the period
        abrupt = abs(steps[1:]) > ABRUPT * abs(steps[:-1])
        jumps = changes.max(axis=(0, 1), where=abrupt, initial=0)
        jolts = changes.max(axis=(0, 1), where=changes < jumps / 2, initial=0)
        found.append((frames.min(axis=(0, 1)), frames.max(axis=(0, 1)), jumps, jolts))
    lowest, highest, jumps, jolts = np.swapaxes(found, 0, 1)
    return lowest.min(axis=0), highest.max(axis=0), jumps.max(axis=0), jolts.max(axis=0)
