"""models/model.pt and the classical method on real particle-in-cell runs, with no tuning on them.

Needs STAGEWISE_TEST_DATA.
"""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import STAGEWISE, measure, scratch
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.model.matching import f1, tally
from stagewise.training.model_file import MODEL

DATA = Path(os.environ["STAGEWISE_TEST_DATA"]).resolve() / "pic"
TURBULENCE = Grid((160, 160), periodic=(True, True))
WAYS: dict[str, tuple[str | Path, ...]] = {
    "predict": ("predict", MODEL.resolve()),
    "find --denoise 0": ("find", "--denoise", "0"),
    "find --min-depth 0.01": ("find", "--min-depth", "0.01"),
    "find": ("find",),
}


def x_points(way: str, source: str) -> pd.DataFrame:
    with scratch() as folder:
        measure([*STAGEWISE, *WAYS[way], DATA / source, "--out", "points.csv"], folder)
        return pd.read_csv(folder / "points.csv").query("kind == 'X'")


def main() -> None:
    reference = pd.read_csv(DATA / "turbulence-points.csv").groupby("frame")
    for way in WAYS:
        for run in ("ppc1", "ppc4"):
            found = x_points(way, f"turbulence/{run}")
            tallies = []
            for frame, labels in reference:
                points = found[found.frame == frame][["i", "j"]].to_numpy()
                true = labels[["i", "j"]].to_numpy()
                tallies.append([tally(points, true, TURBULENCE, radius) for radius in (5, 2)])
            print(f"{way}, {run}: F1 within 5 and 2 cells {f1(np.sum(tallies, axis=0)).round(3)}")
        for source in ("harris", "warpx/npz/f_0030.npz", "warpx/npz/f_0600.npz"):
            for frame, rows in x_points(way, source).groupby("frame"):
                sites = sorted(map(tuple, rows[["i", "j"]].round(1).to_numpy().tolist()))
                print(f"{way}, {source}, step {frame}: {sites if len(sites) < 10 else len(sites)}")


if __name__ == "__main__":
    main()
