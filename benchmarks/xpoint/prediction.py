"""`predict` with models/model.pt on large frames, and at resolutions that it was not trained on."""

from pathlib import Path

import numpy as np

from benchmarks.measuring import ROUNDS, STAGEWISE, measure, middle, scratch
from stages.engine.outputs.model_file import MODEL
from stages.xpoint.dataset.features import noisy_field
from stages.xpoint.field.frame import Grid
from stages.xpoint.labels.finder import find_nulls
from stages.xpoint.model.matching import tally
from stages.xpoint.synthetic.mhd import Solver, State

SIZE = 1024
SOLVER = Solver(128, 0.008)


def large_frames(folder: Path, state: State) -> None:
    """The larger frame is sixteen copies of the smaller, so it has sixteen times the points."""
    for side, copies in ((SIZE, 1), (4 * SIZE, 4)):
        bx, by = np.tile(SOLVER.vectors(state, SIZE)[0].astype(np.float32), (1, copies, copies))
        np.savez(folder / f"{side}.npz", bx=bx, by=by)
    command = *STAGEWISE, "predict", MODEL.resolve()
    rounds = [
        [measure([*command, f"{side}.npz"], folder) for side in (SIZE, 4 * SIZE)]
        for _ in range(ROUNDS)
    ]
    ratios = middle([large.seconds / small.seconds for small, large in rounds], ".1f")
    print(f"predict: {rounds[-1][0]} → {rounds[-1][1]}: {ratios} times as long", flush=True)


def other_resolutions(folder: Path, states: list[State]) -> None:
    """Points match within 5 cells of the model's own grid of 256²."""
    rng = np.random.default_rng(2)
    for size, noise in ((256, 0), (128, 0), (SIZE, 0), (SIZE, 0.15)):
        grid, frames = Grid((size, size), periodic=(True, True)), folder / f"{size}_{noise}"
        frames.mkdir()
        true = []
        for number, state in enumerate(states):
            bx, by = SOLVER.vectors(state, size)[0].astype(np.float32)
            true.append(find_nulls(bx, by, grid)["X"])
            bx, by = noisy_field(bx, by, noise, rng)
            np.savez(frames / f"frame_{number}.npz", bx=bx, by=by)
        for zoom in dict.fromkeys([1, 256 / size]):
            flags = f"--zoom={zoom}", "--out=points.csv"
            measure([*STAGEWISE, "predict", MODEL.resolve(), frames, *flags], folder)
            rows = np.loadtxt(folder / "points.csv", delimiter=",", skiprows=1, usecols=(4, 5, 6))
            hits, false_alarms, misses = np.sum(
                [
                    tally(rows[rows[:, 2] == number, :2], its, grid, 5 * size / 256)
                    for number, its in enumerate(true)
                ],
                axis=0,
            )
            print(
                f"{size}², {noise:.0%} noise, --zoom {zoom:g}: precision "
                f"{hits / (hits + false_alarms):.3f}, recall {hits / (hits + misses):.3f}"
            )


def main() -> None:
    rng = np.random.default_rng(1)
    states = [SOLVER.advance(SOLVER.turbulence(rng, 6.2), 0.5) for _ in range(8)]
    with scratch() as folder:
        large_frames(folder, states[0])
        other_resolutions(folder, states)


if __name__ == "__main__":
    main()
