"""Draw small synthetic pictures of round cells among rods that are just as bright."""

import numpy as np

from stagewise import run
from stagewise.core import params
from stagewise.core.console import counted, say
from stagewise.core.files import atomic_folder
from stagewise.io.images.png import save_png
from stagewise.tasks.masks.simulate import Simulate, drawn
from stagewise.tasks.masks.store import SIMULATED


def main() -> None:
    settings = params.load("simulate", Simulate)
    with atomic_folder(SIMULATED) as folder:
        for number in range(settings.pictures):
            pair = drawn(settings.size, np.random.default_rng([settings.seed, number]))
            for kind, values in zip(("images", "masks"), pair, strict=True):
                (folder / kind).mkdir(exist_ok=True)
                save_png(folder / kind / f"{number:03}.png", values)
    say(f"simulate: {counted(settings.pictures, 'synthetic picture')} → {SIMULATED}")


if __name__ == "__main__":
    run(main)
