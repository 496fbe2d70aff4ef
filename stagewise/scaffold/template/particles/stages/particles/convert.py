"""Copy each split into chunked HDF5, a trajectory at a time, and describe the scene from train."""

from pathlib import Path

from stagewise import run, say
from stagewise.core import params
from stagewise.core.files import atomic_folder
from stagewise.tasks.particles.convert import Convert, copy_splits, source_files
from stagewise.tasks.particles.describe import describe, summarise
from stagewise.tasks.particles.trajectories import METADATA, TRAJECTORIES


def main() -> None:
    settings = params.load("convert", Convert)
    files = source_files(Path(settings.source))
    with atomic_folder(TRAJECTORIES) as folder:
        stores = copy_splits(files, settings, folder)
        scene = describe(stores, files, settings)
        scene.save(folder / METADATA)
    say(f"convert: {summarise(stores, scene)} → {TRAJECTORIES}")


if __name__ == "__main__":
    run(main)
