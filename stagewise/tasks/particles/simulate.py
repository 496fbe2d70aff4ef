"""Synthetic blocks of dry sand that fall and collapse in the unit square.

They move by the material point method with affine transfers. The sand is elastic until it yields by
Mohr and Coulomb's rule, and it bears no tension. Lengths are in metres and times in seconds.
Stresses are per unit density, and every particle has the same mass.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stagewise.core.params import Section
from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.trajectories import MATERIAL, Trajectory

SAND = 6  # its type in GNS's data sets
WIDTHS, HEIGHTS, DROPS = (0.15, 0.4), (0.2, 0.5), (0.0, 0.3)  # metres
FASTEST = 1.0  # sideways, in metres a second
FRICTION_ANGLES = 20, 40
RADIUS = 1.8  # in spacings: a particle at rest has eight neighbours

GRAVITY = np.array([0.0, -9.81])
BULK_MODULUS = 400.0
SHEAR_MODULUS = 200.0
BULK_VISCOSITY = 0.4  # without it a heap rings with sound
WALL_FRICTION = 0.5
COURANT = 0.4

STENCIL = np.array([(i, j) for i in range(3) for j in range(3)])


class Simulate(Section):
    train: int = Field(100, ge=1, description="Trajectories to train on.")
    valid: int = Field(6, ge=1, description="Trajectories to validate on.")
    test: int = Field(20, ge=1, description="Trajectories to test on.")
    steps: int = Field(100, ge=8, description="Frames of each trajectory.")
    interval: float = Field(0.008, gt=0, le=1, description="Seconds between frames.")
    cells: int = Field(
        16, ge=8, description="Cells along the box of 1 m; each starts with four particles."
    )
    seed: int = Field(0, ge=0, description="Seed of the initial conditions.")


def gns_metadata(settings: Simulate) -> dict[str, Any]:
    return {
        "bounds": [[0, 1], [0, 1]],
        "dim": 2,
        "dt": settings.interval,
        "sequence_length": settings.steps,
        "default_connectivity_radius": RADIUS * 0.5 / settings.cells,
    }


def collapse(settings: Simulate, stream: int, index: int) -> Trajectory:
    """Drop a block of random size, speed and friction. Each split has a `stream` of its own."""
    rng = np.random.default_rng([settings.seed, stream, index])
    spacing = 0.5 / settings.cells
    counts = [round(rng.uniform(*span) / spacing) for span in (WIDTHS, HEIGHTS)]
    corner = rng.uniform(0, 1 - counts[0] * spacing), rng.uniform(*DROPS)
    lattice = np.indices(counts).reshape(2, -1).T
    position = corner + spacing * (lattice + rng.uniform(0.35, 0.65, lattice.shape))
    velocity = np.zeros_like(position) + np.array([rng.uniform(-FASTEST, FASTEST), 0])
    friction = math.tan(math.radians(rng.uniform(*FRICTION_ANGLES)))

    sand, frames = Sand(position, velocity, friction, settings.cells), [position]
    while len(frames) < settings.steps:
        sand.advance(settings.interval)
        frames.append(sand.position)
    types, material = np.full(len(position), SAND), np.full(len(position), friction, np.float32)
    name = f"simulation_trajectory_{index}"
    return Trajectory(name, np.array(frames, "f4"), types, {MATERIAL: material})


@dataclass
class Sand:
    position: Array  # [particle, axis]
    velocity: Array
    friction: float  # the tangent of the angle of friction
    cells: int  # along a side of the box

    def __post_init__(self) -> None:
        count = len(self.position)
        self.gradient = np.zeros((count, 2, 2))  # of the velocity: [particle, component, axis]
        self.volume = np.ones(count)  # over that at rest
        # The deviatoric stress as (σxx − σyy) / 2 + iσxy, which a rotation only multiplies.
        self.shear = np.zeros(count, complex)

    def advance(self, time: float) -> None:
        sound = math.sqrt(BULK_MODULUS + SHEAR_MODULUS)
        longest = COURANT / self.cells / max(sound, 2 * BULK_VISCOSITY * self.cells)
        steps = math.ceil(time / longest)
        for _ in range(steps):
            self._step(time / steps)

    def _step(self, dt: float) -> None:
        nodes, weights, offsets = self._stencil()
        inertia = 4 * self.cells**2  # the inverse of the weights' second moment
        affine = self.gradient - dt * inertia * self._stress(dt)
        momenta = self.velocity[:, None] + offsets @ affine.transpose(0, 2, 1)

        side = self.cells + 3

        def to_grid(values: Array | float) -> Any:
            return np.bincount(nodes.ravel(), (weights * values).ravel(), side**2)

        mass = to_grid(1)
        momentum = np.stack([to_grid(momenta[..., axis]) for axis in (0, 1)], axis=1)
        flow = momentum / np.maximum(mass, 1e-12)[:, None] + dt * GRAVITY
        _stop_at_walls(flow.reshape(side, side, 2))

        weighted = flow[nodes] * weights[..., None]
        self.velocity = weighted.sum(axis=1)
        self.gradient = inertia * weighted.transpose(0, 2, 1) @ offsets
        self.position = np.clip(self.position + dt * self.velocity, 0, 1)

    def _stencil(self) -> tuple[NDArray[np.int64], Array, Array]:
        """Find each particle's nine nodes, their B-spline weights, and the way to them."""
        scaled = self.position * self.cells + 1  # a row of nodes lies beyond each wall
        nearest = np.rint(scaled).astype(int)
        off = scaled - nearest
        x, y = np.stack([(0.5 - off) ** 2 / 2, 0.75 - off**2, (0.5 + off) ** 2 / 2]).T
        nodes = nearest[:, None] + STENCIL - 1
        return (
            nodes[..., 0] * (self.cells + 3) + nodes[..., 1],
            x[:, STENCIL[:, 0]] * y[:, STENCIL[:, 1]],
            (nodes - scaled[:, None]) / self.cells,
        )

    def _stress(self, dt: float) -> Array:
        """Strain the sand for `dt`, and give its stress as [particle, axis, axis]."""
        (xx, xy), (yx, yy) = self.gradient.transpose(1, 2, 0)
        self.volume *= np.exp(dt * (xx + yy))
        elastic = BULK_MODULUS * (1 - self.volume)
        pressure = np.maximum(elastic - BULK_VISCOSITY * (xx + yy), 0) * (elastic > 0)
        trial = self.shear * np.exp(1j * dt * (yx - xy))
        trial += dt * SHEAR_MODULUS * (xx - yy + 1j * (xy + yx))
        strength = pressure * math.sin(math.atan(self.friction))
        self.shear = trial * np.minimum(1, strength / np.maximum(abs(trial), 1e-12))
        normal, across = self.shear.real, self.shear.imag
        return np.array([[normal - pressure, across], [across, -normal - pressure]]).T


def _stop_at_walls(flow: Array) -> None:
    """Stop the nodes on and beyond a wall from entering it, with friction. `flow` is [x, y, 2]."""
    walls = (flow[:2], 0, -1), (flow[-2:], 0, 1), (flow[:, :2], 1, -1), (flow[:, -2:], 1, 1)
    for nodes, axis, outward in walls:
        impact, along = np.maximum(outward * nodes[..., axis], 0), nodes[..., 1 - axis]
        nodes[..., axis] -= outward * impact
        along -= np.clip(along, -WALL_FRICTION * impact, WALL_FRICTION * impact)
