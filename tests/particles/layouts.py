"""Trajectories with known motion, saved with numpy and h5py as other tools save them."""

import h5py
import numpy as np

GRAVITY = [0, -1e-4]


def thrown(seed, steps=30, particles=None):
    """(positions, types, material) of particles in free fall."""
    rng = np.random.default_rng(seed)
    count, time = particles or 20 + seed % 7, np.arange(steps)[:, None, None]
    start, speed = rng.uniform(0.3, 0.7, (count, 2)), rng.normal(0, 1e-3, (count, 2))
    positions = start + speed * time + np.array(GRAVITY) * time**2 / 2
    return positions, rng.integers(5, 7, count), np.full(count, rng.random())


def objects(*parts):
    return np.fromiter(parts, object)


def save_npz(path, trajectories, save=np.savez):
    save(path, **{f"run_{n}": objects(*parts) for n, parts in enumerate(trajectories)})


def save_hdf5(path, trajectories, names=("positions", "particle_type", "material_property")):
    with h5py.File(path, "w") as file:
        for number, parts in enumerate(trajectories):
            file.create_group(f"{number:05}").update(zip(names, parts, strict=False))


def load_npz(path):
    with np.load(path, allow_pickle=True) as file:
        return [tuple(parts) for parts in file.values()]


def load_as_gns_does(path):
    with h5py.File(path) as file:
        names = "positions", "particle_type", "material_property"
        return [tuple(group[name][()] for name in names) for group in file.values()]
