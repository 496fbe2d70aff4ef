"""`predict` with models/model.pt on large frames, and at resolutions that it was not trained on."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import ROUNDS, STAGEWISE, measure, middle, scratch
from stagewise.tasks.xpoint.augmentation import noisy_field
from stagewise.tasks.xpoint.field.frame import Grid
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.matching import f1, tally
from stagewise.tasks.xpoint.simulate import Solver, State
from stagewise.training.model_file import MODEL

SIZE, NOISE = 1024, 0.15
SOLVER = Solver(128, 0.008)


def large_frames(folder: Path, state: State) -> None:
    """Use copies of a field of 128², so that the network must work on every cell."""
    for side in (SIZE, 4 * SIZE):
        bx, by = np.tile(SOLVER.vectors(state)[0].astype(np.float32), (1, side // 128, side // 128))
        bx, by = noisy_field(bx, by, NOISE, np.random.default_rng(0))
        np.savez(folder / f"{side}.npz", bx=bx, by=by)
    command = *STAGEWISE, "predict", MODEL.resolve()
    rounds = [
        [measure([*command, f"{side}.npz"], folder) for side in (SIZE, 4 * SIZE)]
        for _ in range(ROUNDS)
    ]
    ratios = middle([large.seconds / small.seconds for small, large in rounds], ".1f")
    print(f"predict: {rounds[-1][0]} → {rounds[-1][1]}: {ratios} times as long", flush=True)


def other_resolutions(folder: Path, states: list[State]) -> None:
    """Give `predict` and `find` 15% white noise. Points match within 5 cells of a grid of 256²."""
    rng = np.random.default_rng(2)
    for size in (128, 256, SIZE):
        grid, frames = Grid((size, size), periodic=(True, True)), folder / str(size)
        frames.mkdir()
        true = []
        for number, state in enumerate(states):
            bx, by = SOLVER.vectors(state, size)[0].astype(np.float32)
            true.append(find_nulls(bx, by, grid)["X"])
            bx, by = noisy_field(bx, by, NOISE, rng)
            np.savez(frames / f"frame_{number}.npz", bx=bx, by=by)
        for command in (("predict", str(MODEL.resolve())), ("find",)):
            measure([*STAGEWISE, *command, frames, "--out=points.csv"], folder)
            rows = pd.read_csv(folder / "points.csv").query("kind == 'X'")
            tallies = []
            for number, labels in enumerate(true):
                found = rows[rows.frame == number][["i", "j"]].to_numpy()
                tallies.append(tally(found, labels, grid, size * 5 / 256))
            print(f"{size}², {command[0]}: F1 {f1(np.sum(tallies, axis=0)):.3f}", flush=True)


def main() -> None:
    rng = np.random.default_rng(1)
    states = [SOLVER.advance(SOLVER.turbulence(rng, 6.2), 0.5) for _ in range(8)]
    with scratch() as folder:
        large_frames(folder, states[0])
        other_resolutions(folder, states)


if __name__ == "__main__":
    main()
