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


def gas(seed, side=4.0, steps=12):
    """Unwrapped positions [step, particle, 3] of a filled periodic box that starts at -1."""
    rng, time = np.random.default_rng(seed), np.arange(steps)[:, None, None]
    start = rng.uniform(-1, side - 1, (round(3 * side**3), 3))
    return start + rng.normal(0, 0.02, start.shape) * time + 0.01 * np.sin(time / 3 + start)


def wrapped(positions, side=4.0):
    return (positions + 1) % side - 1


def dump_frames(positions, style="x y z", side=4.0, sides="pp pp pp", every=10, **columns):
    """The text of each frame of a LAMMPS dump, with its rows in a new order each time."""
    rng, count = np.random.default_rng(0), positions.shape[1]
    columns = {"id": 2 * np.arange(count) + 1, "type": 1} | columns
    frames = []
    for step, frame in enumerate(positions):
        table = {
            name: np.resize(values, count) for name, values in columns.items() if values is not None
        }
        table |= zip(style.split(), frame.T, strict=True)
        rows = [" ".join(map(str, row)) + "\n" for row in zip(*table.values(), strict=True)]
        frames.append(
            f"ITEM: TIMESTEP\n{step * every}\nITEM: NUMBER OF ATOMS\n{count}\n"
            f"ITEM: BOX BOUNDS {sides}\n"
            + 3 * f"-1 {side - 1}\n"
            + f"ITEM: ATOMS {' '.join(table)}\n"
            + "".join(rng.permutation(rows))
        )
    return frames


def save_dump(path, positions, **options):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(dump_frames(positions, **options)))
    return path
