"""A force between pairs, with damping, gravity and walls, fitted by linear least squares."""

from collections.abc import Iterator, Sequence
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
CLOSEST = 0.1  # the percentile of distances within which the force is held constant
SMOOTHING = 1e-4  # the weight of the splines' differences, for distances that few pairs have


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
    while len(samples) < MOST_FRAMES and (particles < MOST_PARTICLES or len(samples) < 10):
        name = names[len(samples) % len(names)]
        step = int(rng.integers(store.steps[name] - 2))
        window = store[name].cut(step, step + 3)
        before, after = scene.box_of(window).velocities(window.frames())
        samples.append(Sample(window, window.frame(1), before, after - before))
        particles += len(window.types)
    return samples


class PairForce:
    """The force, fitted to the samples. `unexplained` is the share of their variance left."""

    def __init__(
        self, samples: Sequence[Sample], scene: Scene, radius: float, is_damped: bool = True
    ) -> None:
        self.scene, self.radius, self.is_damped = scene, radius, is_damped
        distances = [self._pairs(sample.trajectory, sample.position)[2] for sample in samples]
        distances.append(np.array([radius / 2]))  # in case no two particles meet
        self.closest = min(np.percentile(np.concatenate(distances), CLOSEST), 0.9 * radius)

        gram, moments, accelerations = np.zeros(()), np.zeros(()), []
        for sample in samples:
            free = scene.free(sample.trajectory.types)
            design = self._design(sample)[:, free].reshape(scene.dim * free.sum(), -1)
            accelerations.append(sample.acceleration[free])
            gram = gram + design.T @ design
            moments = moments + design.T @ sample.acceleration[free].T.ravel()
        self.coefficients = np.linalg.lstsq(gram + self._penalty(samples[0], gram), moments)[0]

        wanted = np.concatenate(accelerations)
        explained = self.coefficients @ (2 * moments - gram @ self.coefficients)
        variance = np.square(wanted - wanted.mean(axis=0)).sum()
        left = np.square(wanted).sum() - explained
        self.unexplained = float(np.clip(left / variance, 0, 1)) if variance else 0.0

    def accelerations(self, trajectory: Trajectory, position: Array, velocity: Array) -> Array:
        total, used = np.zeros_like(position), 0
        for acts_on, splines, directions in self._terms(trajectory, position, velocity):
            strengths = splines @ self.coefficients[used : (used := used + splines.shape[1])]
            total += acts_on @ (strengths[:, None] * directions)
        return total / self.scene.masses(trajectory)[:, None] + self.coefficients[used:]

    def _design(self, sample: Sample) -> Array:
        """Give what each coefficient adds to the accelerations: [axis, particle, coefficient]."""
        count, dim = sample.position.shape
        mobility, blocks = 1 / self.scene.masses(sample.trajectory)[:, None], []
        for acts_on, splines, directions in self._terms(*sample[:3]):
            by_axis = [(acts_on @ (splines * along[:, None])).toarray() for along in directions.T]
            blocks.append(mobility * np.array(by_axis))
        gravity = np.repeat(np.eye(dim)[:, None], count, axis=1)
        return np.concatenate([*blocks, gravity], axis=2)

    def _penalty(self, sample: Sample, gram: Array) -> Array:
        """Tie each coefficient weakly to the next of its term."""
        penalty, used = np.zeros_like(gram), 0
        for term in self._terms(*sample[:3]):
            own = slice(used, used := used + term.splines.shape[1])
            differences = np.diff(np.eye(term.splines.shape[1]), axis=0)
            weight = SMOOTHING * np.median(gram.diagonal()[own])
            penalty[own, own] = weight * differences.T @ differences
        return penalty

    def _pairs(
        self, trajectory: Trajectory, position: Array
    ) -> tuple[NDArray[np.int64], Array, Array]:
        """List each pair once, with its direction and its distance.

        Among grains of several sizes, that is the distance of mean ones with the same gap.
        """
        box = self.scene.box_of(trajectory)
        pairs = box.tree(position).query_pairs(self.radius, output_type="ndarray").T
        apart = box.shortest(position[pairs[0]] - position[pairs[1]])
        distance = np.linalg.norm(apart, axis=1)
        direction = apart / np.maximum(distance, 1e-9 * self.radius)[:, None]
        for name, to_radius in (("radius", 1), ("diameter", 0.5)):
            if name in self.scene.properties:
                excess = trajectory.properties[name] - self.scene.properties[name][0]
                return pairs, direction, distance - to_radius * excess[pairs].sum(axis=0)
        return pairs, direction, distance

    def _terms(self, trajectory: Trajectory, position: Array, velocity: Array) -> Iterator[Term]:
        count, known = len(position), self.scene.particle_types
        pairs, direction, distance = self._pairs(trajectory, position)
        kinds, kind_count = np.zeros(len(distance), int), 1
        if len(known) <= MOST_TYPES:
            low, high = np.sort(np.searchsorted(known, trajectory.types)[pairs], axis=0)
            kinds, kind_count = high * (high + 1) // 2 + low, len(known) * (len(known) + 1) // 2
        acts_on = _incidence(pairs[0], count) - _incidence(pairs[1], count)
        reach = (distance - self.closest) / (self.radius - self.closest)
        slip = velocity[pairs[0]] - velocity[pairs[1]]
        yield from self._contact(acts_on, reach, direction, slip, kinds, kind_count)

        box = self.scene.box_of(trajectory)
        for axis, side in np.argwhere(np.isfinite(self.scene.box.walls)):
            inward = np.eye(self.scene.dim)[axis] * (-1 if side else 1)
            reach = inward[axis] * (position[:, axis] - box.walls[axis, side]) / self.radius
            near = np.flatnonzero(reach < 1)
            normals, kinds = np.tile(inward, (len(near), 1)), np.zeros(len(near), int)
            acts_on = _incidence(near, count)
            yield from self._contact(acts_on, reach[near], normals, velocity[near], kinds, 1)

    def _contact(
        self,
        acts_on: sparse.csr_array,
        reach: Array,
        normals: Array,
        slip: Array,
        kinds: NDArray[np.int64],
        kind_count: int,
    ) -> Iterator[Term]:
        """Yield a push along the normals, and damping along and across them."""
        yield Term(acts_on, _splines(reach, FORCE_SPLINES, kinds, kind_count), normals)
        if self.is_damped:
            splines = _splines(reach, DAMPING_SPLINES, kinds, kind_count)
            along = (slip * normals).sum(axis=1, keepdims=True) * normals
            speed = np.linalg.norm(self.scene.vel_std) or 1  # so that all columns are of one size
            yield Term(acts_on, splines, along / speed)
            yield Term(acts_on, splines, (slip - along) / speed)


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
    knots = np.pad(np.linspace(0, 1, count - 2), 3, mode="edge")
    values = BSpline.design_matrix(reach.clip(0, 1), knots, 3, extrapolate=True)
    columns = values.indices + count * np.repeat(kinds, 4)
    return sparse.csr_array((values.data, columns, values.indptr), shape)
