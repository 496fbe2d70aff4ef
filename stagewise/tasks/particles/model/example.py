"""A made-up cloud of particles, by which a model file checks the code of one step."""

from typing import Any

import numpy as np

from stagewise.tasks.particles.dataset.trajectory import Array, Trajectory
from stagewise.tasks.particles.model.graphs import Features
from stagewise.tasks.particles.model.network import Simulator

PARTICLES = 24
RADII = 2.5  # of the cloud, which lies in a corner, so that it has neighbours and walls


def made_up_cloud(features: Features) -> dict[str, Any]:
    scene, rng = features.scene, np.random.default_rng(0)
    shape = features.history + 1, PARTICLES, scene.dim
    start = scene.box.lower + rng.uniform(0, RADII * scene.default_connectivity_radius, shape[1:])
    velocities = rng.normal(0, features.acceleration_scale, shape).cumsum(axis=0)
    return {
        "positions": scene.box.wrapped(start + velocities.cumsum(axis=0)),
        "types": rng.choice(scene.particle_types, PARTICLES),
        "material": rng.normal(scene.material_mean, scene.material_std, PARTICLES),
    }


def accelerations_of(model: Simulator, features: Features, cloud: dict[str, Any]) -> Array:
    start = Trajectory("example", **{name: it.numpy() for name, it in cloud.items()})
    outputs = model(features.graph(start.frames(), start))
    return features.accelerations(outputs) - features.scene.acc_mean
