"""The X-point pipeline on one run of 150 frames of 1024².

The frames are synthetic turbulence with few eddies, whose X-points lie some hundred cells
apart. It takes 7 GB of temporary disk.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from benchmarks.measuring import change, new_project, scratch, stage
from stages.xpoint.synthetic.mhd import Solver

SIZE, FEW, MANY = 1024, 15, 150
PREPARATION = "convert", "label", "patchify"
SOLVER = Solver(128, 0.008)
TRAININGS: dict[str, dict[str, object]] = {  # each changes the one before
    "not balanced": {"patchify.empty_ratio": None},
    "balanced": {"patchify.empty_ratio": 0.25},
    "balanced, with a wider filter": {
        "patchify.size": 128,
        "patchify.max_patches": 2400,
        "model.denoising": 12,
        "model.heatmap_sigma": 2,
    },
}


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
    few, many = (sum(cost.seconds for cost in its.values()) for its in costs.values())
    print(f"{FEW} → {MANY} frames: {many / few:.1f} times as long")
    for name in ("frames.h5", "patches.h5"):
        print(f"data/{name}: {(root / 'data' / name).stat().st_size / 1e9:.2f} GB", flush=True)


def learn(root: Path) -> None:
    change(root, {"patchify.test_share": 0.1, "patchify.valid_share": 0.05})
    subprocess.run([sys.executable, "-m", "stages.xpoint.label"], cwd=root, check=True)
    for name, settings in TRAININGS.items():
        change(root, settings)
        subprocess.run([sys.executable, "-m", "stages.xpoint.patchify"], cwd=root, check=True)
        for module in ("train", "evaluate"):
            stage(root, module)
        print(f"{name}: {json.loads((root / 'metrics/eval.json').read_bytes())}", flush=True)


def main() -> None:
    with scratch() as folder:
        write_run(folder / "run")
        root = new_project(folder / "project", "xpoint", {"convert.source": folder / "run"})
        prepare(root)
        learn(root)


if __name__ == "__main__":
    main()
