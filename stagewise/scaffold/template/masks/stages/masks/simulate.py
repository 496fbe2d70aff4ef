"""Draw small synthetic pictures of round cells among rods that are just as bright."""

import numpy as np

from stagewise import run, say
from stagewise.core import params
from stagewise.core.console import counted
from stagewise.core.files import atomic_folder
from stagewise.io.images.png import save_png
from stagewise.tasks.masks.simulate import Simulate, draw_cells
from stagewise.tasks.masks.store import SIMULATED


def main() -> None:
    settings = params.load("simulate", Simulate)
    with atomic_folder(SIMULATED) as folder:
        (folder / "images").mkdir()
        (folder / "masks").mkdir()
        for number in range(settings.pictures):
            rng = np.random.default_rng([settings.seed, number])
            picture, mask = draw_cells(settings.size, rng)
            save_png(folder / f"images/{number:03}.png", picture)
            save_png(folder / f"masks/{number:03}.png", mask)
    say(f"simulate: {counted(settings.pictures, 'synthetic picture')} → {SIMULATED}")


if __name__ == "__main__":
    run(main)
