"""Copy each split into chunked HDF5, a trajectory at a time, and describe the scene from train."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from stages import params
from stages.console import UserError, counted, listed, progress_bar, run, say, warn
from stages.engine.splits import SPLITS, Split
from stages.formats.files.atomic import atomic_folder
from stages.particles.dataset import store
from stages.particles.dataset.scene import Scene
from stages.particles.dataset.store import METADATA, TRAJECTORIES, Store, store_of
from stages.particles.dataset.trajectory import Trajectory
from stages.particles.ingest.boundaries import check_inside
from stages.particles.ingest.describe import describe
from stages.particles.ingest.metadata import Metadata
from stages.particles.ingest.source import Convert, source_files, split_trajectories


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


def main() -> None:
    settings = params.load("convert", Convert)
    files = source_files(Path(settings.source))
    if (force := files["train"].with_name("force.py")).exists():
        warn(
            f"{force}: is never run, so the model is not told that force. If it varies with place, "
            "set model.position: true, and the model learns it from the data"
        )
    # DVC would not see a change to a metadata.json that lies beside a single file.
    metadata = Metadata(Path(settings.source) / METADATA)
    with atomic_folder(TRAJECTORIES) as folder:
        copy_splits(files, settings, folder)
        stores = {split: Store(store_of(split, folder)) for split in SPLITS}
        scene = describe(stores["train"], settings, metadata)
        whole = [split for split in files if split != "train" or len(files) == len(SPLITS)]
        metadata.check_sizes(scene.dim, {it: [*stores[it].steps.values()] for it in sorted(whole)})
        check_held_out(stores, scene)
        scene.save(folder / METADATA)
    sizes = ", ".join(f"{len(it.steps):,} {split}" for split, it in stores.items())
    prescribed = sorted(set(scene.particle_types) & set(scene.prescribed_types))
    types = counted(len(scene.particle_types), "particle type")
    say(
        f"convert: {sizes} trajectories in {scene.dim}-D, with {types}"
        f"{f', of which {prescribed} prescribed' if prescribed else ''} → {TRAJECTORIES}"
    )


if __name__ == "__main__":
    run(main)
