"""A force between pairs, with damping, gravity and walls, fitted by linear least squares."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.interpolate import BSpline

from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Store, Trajectory

FORCE_SPLINES, DAMPING_SPLINES = 24, 4  # cubic, in the distance
MOST_TYPES = 4  # for each pair of types to have a force of its own
MOST_PARTICLES, MOST_FRAMES = 30_000, 400  # in the frames that are fitted
CHUNK = 2000  # particles that are fitted at once
SIZES = {"radius": 1.0, "diameter": 0.5}  # the properties that give a radius, and its share
SMOOTHING = 1e-7  # the weight of the splines' differences, for distances that few pairs have


class Sample(NamedTuple):
    """A frame of a trajectory. The arrays are [particle, axis]."""

    trajectory: Trajectory
    position: Array
    velocity: Array
    acceleration: Array


class Term(NamedTuple):
    """Forces of one form. Each is the sum of its splines' values, times its direction."""

    acts_on: sparse.csr_array  # [particle, force]: 1, and −1 for the other of a pair
    splines: sparse.csr_array  # [force, coefficient]
    directions: Array  # [force, axis]


def sample_frames(store: Store, scene: Scene) -> list[Sample]:
    """Draw frames from all over a split, the same ones every time."""
    names = [name for name, steps in store.steps.items() if steps >= 3]
    rng, particles = np.random.default_rng(0), 0
    samples: list[Sample] = []
    most = min(MOST_FRAMES, sum(store.steps[name] - 2 for name in names))
    while len(samples) < most and (particles < MOST_PARTICLES or len(samples) < 6):
        name = names[len(samples) % len(names)]
        step = int(rng.integers(store.steps[name] - 2))
        window = store[name].cut(step, step + 3)
        before, after = scene.box_of(window).velocities(window.frames())
        samples.append(Sample(window, window.frame(1), before, after - before))
        particles += len(window.types)
    return samples


class Contacts(NamedTuple):
    """Pairs of particles, or particles near one wall. The arrays are by contact."""

    first: NDArray[np.int64]
    second: NDArray[np.int64]  # empty for a wall
    distances: Array
    normals: Array  # [contact, axis], towards the first
    slips: Array  # [contact, axis]: the first's relative velocity
    kinds: NDArray[np.int64]  # each of which has a force of its own


class PairForce:
    """The force, fitted to the samples. `unexplained` is the share of their variance left."""

    def __init__(
        self, samples: Sequence[Sample], scene: Scene, radius: float, is_damped: bool = True
    ) -> None:
        self.scene, self.radius, self.is_damped = scene, radius, is_damped
        types = len(scene.particle_types)
        self.pair_kinds = types * (types + 1) // 2 if types <= MOST_TYPES else 1
        distances = (self._pairs(sample, 0).distances for sample in samples)
        self.closest = min(each.min(initial=radius / 2) for each in distances)

        gram, moments, accelerations = np.zeros(()), np.zeros(()), []
        together = max(CHUNK // len(samples[0].position), 1)
        for first in range(0, len(samples), together):
            chunk = samples[first : first + together]
            free = np.concatenate([scene.free(sample.trajectory.types) for sample in chunk])
            accelerations.append(np.concatenate([sample.acceleration for sample in chunk])[free])
            design = np.concatenate(self._design(chunk)[:, free])
            gram = gram + design.T @ design
            moments = moments + design.T @ accelerations[-1].T.ravel()
        self.coefficients = np.linalg.lstsq(gram + self._penalty(samples[0], gram), moments)[0]

        wanted = np.concatenate(accelerations)
        explained = self.coefficients @ (2 * moments - gram @ self.coefficients)
        variance = np.square(wanted - wanted.mean(axis=0)).sum()
        left = np.square(wanted).sum() - explained
        self.unexplained = float(np.clip(left / variance, 0, 1)) if variance else 0.0

    def accelerations(self, trajectory: Trajectory, position: Array, velocity: Array) -> Array:
        total, used = np.zeros_like(position), 0
        for acts_on, splines, directions in self._terms(
            [Sample(trajectory, position, velocity, total)]
        ):
            strengths = splines @ self.coefficients[used : used + splines.shape[1]]
            total += acts_on @ (strengths[:, None] * directions)
            used += splines.shape[1]
        return total / self.scene.masses(trajectory)[:, None] + self.coefficients[used:]

    def _design(self, samples: Sequence[Sample]) -> Array:
        """Give what each coefficient adds to the accelerations: [axis, particle, coefficient]."""
        masses = np.concatenate([self.scene.masses(sample.trajectory) for sample in samples])
        blocks = []
        for acts_on, splines, directions in self._terms(samples):
            by_axis = [(acts_on @ (splines * along[:, None])).toarray() for along in directions.T]
            blocks.append(np.array(by_axis) / masses[:, None])
        gravity = np.repeat(np.eye(self.scene.dim)[:, None], len(masses), axis=1)
        return np.concatenate([*blocks, gravity], axis=2)

    def _penalty(self, sample: Sample, gram: Array) -> Array:
        """Tie each coefficient weakly to the next of its term."""
        penalty, used = np.zeros_like(gram), 0
        for term in self._terms([sample]):
            count = term.splines.shape[1]
            own, differences = slice(used, used + count), np.diff(np.eye(count), axis=0)
            penalty[own, own] = (
                SMOOTHING * gram.diagonal()[own].mean() * differences.T @ differences
            )
            used += count
        return penalty

    def _terms(self, samples: Sequence[Sample]) -> Iterator[Term]:
        """Yield, for the pairs and each wall, a push, and damping along and across its normal."""
        *starts, count = np.cumsum([0, *(len(sample.position) for sample in samples)]).tolist()
        speed = np.linalg.norm(self.scene.vel_std) or 1  # so that all columns are of one size
        sources = [(self._pairs, self.closest, self.pair_kinds)]
        for axis, side in np.argwhere(np.isfinite(self.scene.box.walls)):
            sources.append((partial(self._near_wall, axis, side), 0, 1))

        for find, closest, kind_count in sources:
            by_field = zip(*map(find, samples, starts), strict=True)
            first, second, distances, normals, slips, kinds = map(np.concatenate, by_field)
            acts_on = _incidence(first, count)
            if len(second):
                acts_on -= _incidence(second, count)
            reach = (distances - closest) / (self.radius - closest)
            yield Term(acts_on, _splines(reach, FORCE_SPLINES, kinds, kind_count), normals)
            if self.is_damped:
                splines = _splines(reach, DAMPING_SPLINES, kinds, kind_count)
                along = (slips * normals).sum(axis=1, keepdims=True) * normals
                yield Term(acts_on, splines, along / speed)
                yield Term(acts_on, splines, (slips - along) / speed)

    def _pairs(self, sample: Sample, start: int) -> Contacts:
        """List each pair once, with the particles numbered from `start`."""
        (trajectory, position, velocity, _), scene = sample, self.scene
        box = scene.box_of(trajectory)
        first, second = pairs = box.tree(position).query_pairs(self.radius, output_type="ndarray").T
        apart = box.shortest(position[first] - position[second])
        distances = np.linalg.norm(apart, axis=1)
        normals = apart / np.maximum(distances, 1e-9 * self.radius)[:, None]
        # Grains of several sizes count as mean ones with the same gap between them.
        for name in sorted(SIZES.keys() & scene.properties)[:1]:
            excess = trajectory.properties[name] - scene.properties[name][0]
            distances -= SIZES[name] * excess[pairs].sum(axis=0)
        low, high = np.sort(np.searchsorted(scene.particle_types, trajectory.types)[pairs], axis=0)
        kinds = (high * (high + 1) // 2 + low) % self.pair_kinds
        slips = velocity[first] - velocity[second]
        return Contacts(start + first, start + second, distances, normals, slips, kinds)

    def _near_wall(self, axis: int, side: int, sample: Sample, start: int) -> Contacts:
        inward = np.eye(self.scene.dim)[axis] * (-1 if side else 1)
        wall = self.scene.box_of(sample.trajectory).walls[axis, side]
        distances = inward[axis] * (sample.position[:, axis] - wall)
        near = np.flatnonzero(distances < self.radius)
        normals, slips = np.tile(inward, (len(near), 1)), sample.velocity[near]
        return Contacts(start + near, near[:0], distances[near], normals, slips, 0 * near)


def _incidence(particles: NDArray[np.int64], count: int) -> sparse.csr_array:
    forces = np.arange(len(particles))
    return sparse.csr_array((np.ones(len(forces)), (particles, forces)), (count, len(forces)))


def _splines(
    reach: Array, count: int, kinds: NDArray[np.int64], kind_count: int
) -> sparse.csr_array:
    """Evaluate `count` cubic B-splines on [0, 1], in separate columns for each kind."""
    shape = len(reach), count * kind_count
    if not len(reach):
        return sparse.csr_array(shape)
    knots = np.pad(np.linspace(0, 1, count - 2) ** 2, 3, mode="edge")  # close where it is steep
    values = BSpline.design_matrix(reach.clip(0, 1), knots, 3, extrapolate=True)
    columns = values.indices + count * np.repeat(kinds, 4)
    return sparse.csr_array((values.data, columns, values.indptr), shape)
