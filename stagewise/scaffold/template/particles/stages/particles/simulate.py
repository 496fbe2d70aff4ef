"""Make the default data: synthetic blocks of sand that fall and collapse, in GNS's npz layout."""

import json
from functools import partial

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, progress, say
from stagewise.core.files import atomic_folder
from stagewise.core.parallel import ordered_map
from stagewise.tasks.particles.simulate import RADIUS, Simulate, collapse
from stagewise.tasks.particles.trajectories import METADATA, SIMULATED, write_npz


def main() -> None:
    settings = params.load("simulate", Simulate)
    sizes = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    metadata = {
        "bounds": [[0, 1], [0, 1]],
        "dim": 2,
        "dt": settings.interval,
        "sequence_length": settings.steps,
        "default_connectivity_radius": RADIUS * 0.5 / settings.cells,
    }
    with atomic_folder(SIMULATED) as folder:
        for stream, (split, size) in enumerate(sizes.items()):
            made = ordered_map(partial(collapse, settings, stream), range(size))
            write_npz(folder / f"{split}.npz", progress(made, "simulate", size, "trajectory"))
        (folder / METADATA).write_text(json.dumps(metadata, indent=2), encoding="utf-8")
    say(f"simulate: {counted(sum(sizes.values()), 'synthetic collapse')} of sand → {SIMULATED}")


if __name__ == "__main__":
    run(main)
