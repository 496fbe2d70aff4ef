"""The speed of each default training, as a share of that of another version of stagewise.

    python -m benchmarks.other_version OTHER_VENV [TASK…]

Each task trains in one process, with its default threads and workers, and then in two.
"""

import json
import os
import sys
from pathlib import Path

from benchmarks.measuring import PREPARATION, ROUNDS, change, measure, middle, scratch

STEPS = {"xpoint": 300, "particles": 1000, "masks": 200, "table": 1000, "tags": 1000}


def run(venv: Path, folder: Path, program: str, *arguments: str | Path) -> None:
    path = os.pathsep.join([str(venv / "bin"), os.environ["PATH"]])
    measure([venv / "bin" / program, *arguments], folder, PATH=path)


def prepared(venv: Path, root: Path, task: str) -> Path:
    run(venv, root.parent, "stagewise", "init", root, f"--task={task}")
    run(venv, root, "dvc", "repro", PREPARATION[task][-1])
    short = {"train.max_steps": STEPS[task], "train.trainer_kwargs": {"limit_val_batches": 2}}
    change(root, {"runtime.accelerator": "cpu", **short})
    return root


def rate(venv: Path, root: Path, devices: int) -> float:
    change(root, {"runtime.devices": devices})
    run(venv, root, "python", "-m", "stages.train")
    return json.loads((root / "metrics/train.json").read_bytes())["samples_per_second"]


def main() -> None:
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    this, other = Path(sys.prefix), Path(sys.argv[1]).absolute()
    for task in sys.argv[2:] or STEPS:
        with scratch() as folder:
            root = prepared(this, folder / "this", task)
            other_root = prepared(other, folder / "other", task)
            for devices in (1, 2):
                shares = [
                    rate(this, root, devices) / rate(other, other_root, devices)
                    for _ in range(ROUNDS)
                ]
                print(f"{task}, devices {devices}: {middle(shares, '.0%')}", flush=True)


if __name__ == "__main__":
    main()
