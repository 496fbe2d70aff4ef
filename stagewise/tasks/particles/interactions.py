"""Measuring on train how far particles interact, how simply, and whether momentum is conserved."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stagewise.core.console import note, warn
from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.pair_force import PairForce, Sample, sample_frames
from stagewise.tasks.particles.scene import MASS, PAIRWISE, Scene
from stagewise.tasks.particles.trajectories import Store

# The neighbours within each radius that is tried, by the number of axes. The first is one shell.
NEIGHBOURS = {2: (6, 12, 20), 3: (14, 28, 54)}
FEWEST_NEIGHBOURS, MOST_NEIGHBOURS = 1, 100  # that are usual
ENOUGH = 1.1  # times the least that any radius leaves unexplained
BALANCED = 0.02  # of the acceleration that a centre of mass would have by chance


def with_interactions(scene: Scene, train: Store, given_radius: float | None) -> Scene:
    """Complete a scene that has no radius, masses or `unexplained` yet."""
    samples = sample_frames(train, scene)
    radii = _radii(samples, scene)
    scene = _with_momentum(
        replace(scene, default_connectivity_radius=given_radius or radii[0]), samples
    )

    tried = [given_radius] if given_radius else radii
    left = {radius: PairForce(samples, scene, radius).unexplained for radius in tried}
    least = min(left.values())
    # Where pairs alone do not explain the motion, message passing reaches beyond the first shell.
    good = [radius for radius in tried if left[radius] <= ENOUGH * least]
    radius = good[0] if least < PAIRWISE else tried[0]

    trees = [scene.box_of(sample.trajectory).tree(sample.position) for sample in samples]
    pairs = sum(tree.count_neighbors(tree, radius) for tree in trees)
    neighbours = pairs / sum(tree.n for tree in trees) - 1
    effect = f"a radius of {radius:g} gives a particle {neighbours:.1f} neighbours on average"
    if not given_radius:
        note(f"{effect}; it is proposed, as none is given (convert.radius)")
    elif not FEWEST_NEIGHBOURS <= neighbours <= MOST_NEIGHBOURS:
        warn(f"{effect}; {radii[0]:g} would be usual (convert.radius)")
    return replace(
        scene, default_connectivity_radius=radius, unexplained=float(f"{left[radius]:.3g}")
    )


def _radii(samples: Sequence[Sample], scene: Scene) -> list[float]:
    """Find the radii that give the median free particle each number of `NEIGHBOURS`."""
    distances = []
    for trajectory, position, *_ in samples:
        if len(position) > 1:
            tree = scene.box_of(trajectory).tree(position)
            ranks = np.minimum(np.add(NEIGHBOURS[scene.dim], 1), len(position))
            distances.append(tree.query(tree.data[scene.free(trajectory.types)], ranks)[0])
    medians = np.median(np.concatenate(distances), axis=0) if distances else np.zeros(0)
    radii = {float(f"{median:.3g}") for median in medians if median > 0}
    return sorted(radii) or [float(scene.box.longest_side)]


def _with_momentum(scene: Scene, samples: Sequence[Sample]) -> Scene:
    """See whether the particles that touch no wall fall together at a constant rate.

    In a closed system that may be so only with the right mass for each type, which is then fitted.
    """
    candidates = [scene]
    if not scene.has_walls and MASS not in scene.properties and len(scene.particle_types) > 1:
        masses = _balancing_masses(scene, samples)
        if (masses > 0).all():
            candidates.append(replace(scene, type_masses=masses.tolist()))
    for candidate in candidates:
        if (gravity := _common_fall(candidate, samples)) is not None:
            return replace(candidate, conserves_momentum=True, gravity=gravity.tolist())
    return scene


def _common_fall(scene: Scene, samples: Sequence[Sample]) -> Array | None:
    """Give the acceleration of the unsupported particles' centre of mass, if it is constant."""
    centres, by_chance, roundings = [], [], []
    for trajectory, position, _, acceleration in samples:
        pairs = scene.box_of(trajectory).neighbours(position, scene.default_connectivity_radius)
        loose = ~scene.supported(position, trajectory, pairs)
        if acceleration[loose].any():  # as what lies still may rest on something unseen
            masses = scene.masses(trajectory)[loose, None]
            weighted = masses / masses.sum() * acceleration[loose]
            centres.append(weighted.sum(axis=0))
            by_chance.append(np.linalg.norm(weighted))
            roundings.append(np.finfo(np.float32).eps * abs(position).max())
    if len(centres) < 5:
        return None
    fall, allowed = np.median(centres, axis=0), BALANCED * np.array(by_chance) + roundings
    if np.mean(np.linalg.norm(centres - fall, axis=1) < allowed) < 0.75:
        return None
    return np.where(abs(fall) > np.median(allowed), fall, 0.0)


def _balancing_masses(scene: Scene, samples: Sequence[Sample]) -> Array:
    """Find the masses of the types, with a mean of 1, that best keep the total momentum."""
    rows = []
    for trajectory, _, _, acceleration in samples:
        rows.append(acceleration.T @ np.equal.outer(trajectory.types, scene.particle_types))
    masses = np.linalg.svd(np.concatenate(rows), full_matrices=False)[2][-1]
    return masses / (masses.mean() or 1)
