"""Make the default data: synthetic blocks of sand that fall and collapse, in GNS's npz layout."""

import json
from functools import partial

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted, progress
from stagewise.core.files import atomic_folder
from stagewise.core.parallel import ordered_map
from stagewise.tasks.particles.simulate import Simulate, collapse, gns_metadata
from stagewise.tasks.particles.trajectories import METADATA, SIMULATED, write_npz


def main() -> None:
    settings = params.load("simulate", Simulate)
    sizes = {"train": settings.train, "valid": settings.valid, "test": settings.test}
    with atomic_folder(SIMULATED) as folder:
        for stream, (split, size) in enumerate(sizes.items()):
            runs = ordered_map(partial(collapse, settings, stream), range(size))
            write_npz(folder / f"{split}.npz", progress(runs, "simulate", size, "trajectory"))
        metadata = json.dumps(gns_metadata(settings), indent=2)
        (folder / METADATA).write_text(metadata, encoding="utf-8")
    say(f"simulate: {counted(sum(sizes.values()), 'synthetic collapse')} of sand → {SIMULATED}")


if __name__ == "__main__":
    run(main)
