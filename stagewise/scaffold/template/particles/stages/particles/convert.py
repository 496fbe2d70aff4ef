"""Copy each split into chunked HDF5, a trajectory at a time, and describe the scene from train."""

from pathlib import Path

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, say, warn
from stagewise.core.files import atomic_folder
from stagewise.core.splits import SPLITS
from stagewise.tasks.particles.convert import Convert, copy_splits, source_files
from stagewise.tasks.particles.describe import check_held_out, describe
from stagewise.tasks.particles.metadata import Metadata
from stagewise.tasks.particles.trajectories import METADATA, TRAJECTORIES, Store, store_of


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
