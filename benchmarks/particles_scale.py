"""Training with ten times the trajectories, and with ten times the particles."""

from pathlib import Path

import numpy as np

from benchmarks.measuring import ROUNDS, middle, new_project, scratch, stage, trained
from stagewise.tasks.particles.trajectories import Trajectory, write_npz

STEPS = 50


def drifting(index: int, particles: int) -> Trajectory:
    """A particle to each unit of area, so that each has as many neighbours in a box of any size."""
    rng = np.random.default_rng(index)
    start = rng.uniform(0, particles**0.5, (particles, 2))
    positions = start + rng.normal(0, 1e-4, (STEPS, particles, 2)).cumsum(axis=0).cumsum(axis=0)
    return Trajectory(f"run_{index}", positions.astype(np.float32), np.zeros(particles, int))


def project(folder: Path, trajectories: int, particles: int, steps: int) -> Path:
    source = folder / "source"
    for number, (split, count) in enumerate({"train": trajectories, "valid": 1, "test": 1}.items()):
        made = (drifting(3 * index + number, particles) for index in range(count))
        write_npz(source / f"{split}.npz", made)
    settings = {
        "convert.source": source,
        "convert.radius": 1.7,
        "model.pushforward": 0,
        "train.max_steps": steps,
        "train.trainer_kwargs": {"limit_val_batches": 1},
    }
    stage(new_project(folder / "project", "particles", settings), "particles.convert")
    return folder / "project"


def main() -> None:
    with scratch() as folder:
        few, many = (
            trained(project(folder / f"{count} runs", count, 1000, 500))["peak_memory_mb"]
            for count in (100, 1000)
        )
        print(f"100 → 1,000 trajectories: {few} → {many} MB, {many / few - 1:+.1%}")
        small, large = (project(folder / str(count), 3, count, 30) for count in (1000, 10_000))
        ratios = [
            trained(small)["samples_per_second"] / trained(large)["samples_per_second"]
            for _ in range(ROUNDS)
        ]
        print(f"1,000 → 10,000 particles: a step takes {middle(ratios, '.1f')} times as long")


if __name__ == "__main__":
    main()
