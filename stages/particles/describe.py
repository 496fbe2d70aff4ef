"""The scene of a data set, from its training trajectories, its parameters and its metadata."""

import numpy as np

from stages.console import UserError, note, progress, warn
from stages.particles import statistics
from stages.particles.boundaries import find_box
from stages.particles.metadata import Metadata
from stages.particles.scene import Scene
from stages.particles.source import Convert
from stages.particles.space import Box
from stages.particles.statistics import Moments, Motion
from stages.particles.store import Store
from stages.particles.trajectory import Array

USUAL_NEIGHBOURS = 1, 100


def describe(train: Store, settings: Convert, metadata: Metadata) -> Scene:
    if max(train.steps.values()) < 3:
        raise UserError(f"{settings.source}: no trajectory of train has the 3 frames of one step")
    box, prescribed = find_box(train, settings, metadata), settings.prescribed
    if prescribed is None:
        prescribed = [-1, 1, 2] if metadata.is_lagrangebench else [3]

    free, every, material, steady = Motion(), Motion(), Moments(), list[Array]()
    types, materials = set[int](), set[float]()
    for it in progress(train, "statistics", len(train.steps), "trajectory"):
        velocities = box.velocities(it.frames())
        own = velocities[:, ~np.isin(it.types, prescribed)]
        every.add(velocities)
        free.add(own)
        if len(steady) < statistics.TRAJECTORIES_SAMPLED:
            steady.append(statistics.steady_accelerations(own))
        types.update(it.types.tolist())
        if it.material is not None:
            material.add(it.material.astype(float)[:, None])
            materials.update((it.material.min(), it.material.max()))
    if not np.any(free.acceleration.std) and not np.any(free.acceleration.mean):
        raise UserError(
            f"{settings.source}: no particle in train accelerates, but for those of the prescribed "
            f"types {prescribed} (convert.prescribed), so there is nothing to learn"
        )
    for name, quantity in (("vel", "velocity"), ("acc", "acceleration")):
        measured = (getattr(motion, quantity) for motion in (free, every))
        metadata.check_moments(name, *((it.mean, it.std) for it in measured))

    lengths = set(train.steps.values())
    return Scene(
        bounds=np.column_stack([box.lower, box.upper]).tolist(),
        periodic_boundary_conditions=box.periodic.tolist(),
        default_connectivity_radius=_radius(train, box, settings, metadata),
        vel_mean=free.velocity.mean.tolist(),
        vel_std=free.velocity.std.tolist(),
        acc_mean=free.acceleration.mean.tolist(),
        acc_std=free.acceleration.std.tolist(),
        gravity=statistics.find_gravity(np.concatenate(steady)).tolist(),
        particle_types=sorted(types),
        prescribed_types=prescribed,
        material_mean=np.sum(material.mean).item(),
        material_std=material.std.item() if len(materials) > 1 else 0.0,
        dim=len(box.lower),
        dt=metadata.positive("dt"),
        sequence_length=lengths.pop() if len(lengths) == 1 else None,
    )


def _radius(train: Store, box: Box, settings: Convert, metadata: Metadata) -> float:
    frames = statistics.sampled_frames(train)
    given = settings.radius or metadata.positive("default_connectivity_radius")
    proposed = statistics.propose_radius(frames, box) or float((box.upper - box.lower).max())
    radius = given or proposed
    count = statistics.mean_neighbours(frames, box, radius)
    effect = f"a radius of {radius:g} gives a particle {count:.1f} neighbours on average"
    if not given:
        note(f"{effect}; it is proposed, as none is given (convert.radius)")
    elif not USUAL_NEIGHBOURS[0] <= count <= USUAL_NEIGHBOURS[1]:
        warn(f"{effect}; {proposed:g} would be usual (convert.radius)")
    return radius
