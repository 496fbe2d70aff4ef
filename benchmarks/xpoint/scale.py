"""The X-point pipeline on one run of 150 frames of 1024².

The frames are synthetic turbulence with few eddies, whose X-points lie some hundred cells
apart. It takes 7 GB of temporary disk.
"""

import json
from pathlib import Path

import numpy as np

from benchmarks.measuring import change, new_project, scratch, stage
from stagewise.tasks.xpoint.simulate import Solver

SIZE, FEW, MANY = 1024, 15, 150
PREPARATION = "convert", "label", "patchify"
SOLVER = Solver(128, 0.008)


def write_run(folder: Path) -> None:
    folder.mkdir()
    state = SOLVER.turbulence(np.random.default_rng(0), 3)
    for number in range(MANY):
        state = SOLVER.advance(state, 0.01)
        bx, by = SOLVER.vectors(state, SIZE)[0].astype(np.float32)
        np.savez(folder / f"frame_{number}.npz", bx=bx, by=by)


def prepare(root: Path) -> None:
    costs = {}
    for frames in (FEW, MANY):
        change(root, {"convert.frames": f"0-{frames - 1}"})
        costs[frames] = {name: stage(root, f"xpoint.{name}") for name in PREPARATION}
    for name in PREPARATION:
        print(f"{name}: {costs[FEW][name]} → {costs[MANY][name]}")
    few = sum(cost.seconds for cost in costs[FEW].values())
    many = sum(cost.seconds for cost in costs[MANY].values())
    print(f"{FEW} → {MANY} frames: {many / few:.1f} times as long")
    for name in ("frames.h5", "patches.h5"):
        print(f"data/{name}: {(root / 'data' / name).stat().st_size / 1e9:.2f} GB", flush=True)


def learn(root: Path) -> None:
    change(root, {"patchify.test_share": 0.1, "patchify.valid_share": 0.05})
    for module in ("xpoint.patchify", "train", "evaluate"):
        print(f"{module}: {stage(root, module)}", flush=True)
    print(json.loads((root / "metrics/eval.json").read_bytes()))


def main() -> None:
    with scratch() as folder:
        write_run(folder / "run")
        root = new_project(folder / "project", "xpoint", {"convert.source": folder / "run"})
        prepare(root)
        learn(root)


if __name__ == "__main__":
    main()
