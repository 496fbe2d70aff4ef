"""Copy each split into chunked HDF5, a trajectory at a time, and describe the scene from train."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from stagewise.core.console import UserError, listed, progress_bar, warn
from stagewise.core.splits import SPLITS, Split
from stagewise.tasks.particles.dataset import store
from stagewise.tasks.particles.dataset.scene import Scene
from stagewise.tasks.particles.dataset.store import Store, store_of
from stagewise.tasks.particles.dataset.trajectory import Trajectory
from stagewise.tasks.particles.ingest.boundaries import check_inside
from stagewise.tasks.particles.ingest.source import Convert, split_trajectories


def copy_splits(files: Mapping[Split, Path], settings: Convert, folder: Path) -> None:
    with ExitStack() as stack:
        stores = {it: stack.enter_context(store.create(store_of(it, folder))) for it in SPLITS}
        bar, first = stack.enter_context(progress_bar("convert", None, "trajectory")), None
        for split, path, trajectory in split_trajectories(files, settings):
            where, kind = f"{path}: {trajectory.name}", _kind(trajectory)
            first = first or (where, kind)
            if kind != first[1]:
                raise UserError(f"{where} is {kind}, but {first[0]} is {first[1]}")
            store.add_trajectory(stores[split], trajectory)
            bar.update()


def _kind(it: Trajectory) -> str:
    material = "without" if it.material is None else "with"
    return f"{it.positions.shape[2]}-D {material} a material property"


def check_held_out(stores: Mapping[Split, Store], scene: Scene) -> None:
    for split in SPLITS[1:]:
        check_inside(split, stores[split], scene.box)
        types = {n for it in stores[split] for n in it.types.tolist()}
        if new := types - set(scene.particle_types):
            warn(f"{split} has particles of type {listed(map(str, sorted(new)))}, and train none")
