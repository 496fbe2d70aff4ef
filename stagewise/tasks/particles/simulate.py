"""Make the default data: synthetic blocks of sand that fall and collapse, in GNS's npz layout."""

import math

import numpy as np
from pydantic import Field

from stagewise.core import params
from stagewise.tasks.particles.dataset.trajectory import Trajectory
from stagewise.tasks.particles.synthetic.mpm import Sand

SAND = 6  # its type in GNS's data sets
WIDTHS, HEIGHTS, DROPS = (0.15, 0.4), (0.2, 0.5), (0.0, 0.3)  # metres
FASTEST = 1.0  # sideways, in metres a second
FRICTION_ANGLES = 20, 40
RADIUS = 1.8  # in spacings: a particle at rest has eight neighbours


class Simulate(params.Section):
    train: int = Field(100, ge=1, description="Trajectories to train on.")
    valid: int = Field(6, ge=1, description="Trajectories to validate on.")
    test: int = Field(20, ge=1, description="Trajectories to test on.")
    steps: int = Field(100, ge=8, description="Frames of each trajectory.")
    interval: float = Field(0.008, gt=0, le=1, description="Seconds between frames.")
    cells: int = Field(
        16, ge=8, description="Cells along the box of 1 m; each starts with four particles."
    )
    seed: int = Field(0, ge=0, description="Seed of the initial conditions.")


def collapse(settings: Simulate, stream: int, index: int) -> Trajectory:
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
    return Trajectory(f"simulation_trajectory_{index}", np.array(frames, "f4"), types, material)
