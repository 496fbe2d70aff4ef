"""`track` against `find --min-depth 0`, on 150 frames of 1024² and on fewer with noise."""

import numpy as np

from benchmarks.measuring import ROUNDS, STAGEWISE, measure, middle, scratch
from benchmarks.xpoint.scale import FEW, MANY, write_run

NOISE = 0.05


def main() -> None:
    with scratch() as folder:
        write_run(folder / "clean")
        (folder / "noisy").mkdir()
        rng = np.random.default_rng(0)
        for name in (f"frame_{number}.npz" for number in range(FEW)):
            with np.load(folder / "clean" / name) as frame:
                field = np.stack([frame["bx"], frame["by"]])
            bx, by = field + rng.normal(0, NOISE, field.shape).astype("f4")
            np.savez(folder / "noisy" / name, bx=bx, by=by)

        for run, count in (("clean", MANY), ("clean", FEW), ("noisy", FEW)):
            flags = (
                run,
                "--denoise=0",
                "--min-depth=0",
                f"--frames=-{count - 1}",
                "--out=points.csv",
            )
            rounds = [
                [measure([*STAGEWISE, command, *flags], folder) for command in ("find", "track")]
                for _ in range(ROUNDS)
            ]
            ratios = middle([track.seconds / find.seconds for find, track in rounds])
            points = len((folder / "points.csv").read_bytes().splitlines()) // count
            print(f"{count} {run} frames of {points:,} points: {ratios} times as long")
            print(f"  find: {rounds[-1][0]}; track: {rounds[-1][1]}", flush=True)


if __name__ == "__main__":
    main()
