"""The default particle simulator on a data set, with several seeds: its scores and its times.

    python -m benchmarks.particles FOLDER [DATA [SEEDS]]

FOLDER gets a project for each seed. Without DATA, or with `sand`, it is the synthetic sand.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import stagewise
from benchmarks.measuring import measure, new_project
from stagewise.core.dvc_yaml import flat
from stagewise.tasks.particles.scene import read_scene
from stagewise.tasks.particles.scoring import ROLLOUT_METRICS
from stagewise.tasks.particles.trajectories import Store

FRONT = 98  # the percentile of x that is the run-out, and of y that is the height


def last_frames(project: Path) -> dict[str, float]:
    """Compare the test rollouts' ends with the truth. Ratios are the model's over the truth's."""
    model = stagewise.load(project / "models/model.pt")
    scene, rows = read_scene(project / "data/trajectories/metadata.json"), []
    for true in Store(project / "data/trajectories/test.h5"):
        frames, box, free = true.frames(), scene.box_of(true), scene.free(true.types)
        started = time.perf_counter()
        said = model.predict(frames, true.types, true.properties, bounds=box.bounds)
        seconds = time.perf_counter() - started
        ends = [np.percentile(each[-1, free], FRONT, axis=0) for each in (said, frames)]
        ours, theirs = (box.velocities(each[-2:])[0, free] for each in (said, frames))
        temperature = ours.var(axis=0).sum() / theirs.var(axis=0).sum()
        drift = np.linalg.norm(ours.mean(axis=0)) / (scene.dt or 1)
        rows.append((*(ends[0] / ends[1])[:2], temperature, drift, seconds))
    names = "run-out", "height", "temperature", "speed of the centre of mass", "seconds a rollout"
    return dict(zip(names, np.mean(rows, axis=0), strict=True))


def scores(project: Path, data: str, seed: int) -> dict[str, float]:
    source = {} if data == "sand" else {"convert.source": Path(data).resolve()}
    new_project(project, "particles", {"seed": seed, **source})
    cost = measure([sys.executable, "-m", "dvc", "repro"], project)
    metrics = flat(json.loads((project / "metrics/eval.json").read_bytes()))
    names = [prefix + name for name in ROLLOUT_METRICS for prefix in ("", "rival.", "baseline.")]
    found = {name: metrics[name] for name in names if name in metrics}
    return found | last_frames(project) | {"seconds of dvc repro": cost.seconds}


def main(folder: str, data: str = "sand", seeds: str = "3") -> None:
    Path(folder).mkdir(parents=True, exist_ok=True)
    runs = [scores(Path(folder, str(seed)).resolve(), data, seed) for seed in range(int(seeds))]
    for name in runs[0]:
        values = [run[name] for run in runs]
        print(f"{name}: {np.mean(values):.3g} ({', '.join(f'{value:.3g}' for value in values)})")


if __name__ == "__main__":
    main(*sys.argv[1:])
