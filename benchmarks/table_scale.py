"""Training on a million rows: its memory, and its rate over that of a bare loop over tensors."""

import contextlib
import json
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch

from benchmarks.measuring import measure
from stages.engine.run import load_run

BATCH = 4096
NUMBERS, CATEGORIES = 28, 4
ROUNDS = 3


def project(folder: Path, rows: int) -> Path:
    folder.mkdir()
    rng = np.random.default_rng(0)
    for start in range(0, rows, 100_000):
        frame = pd.DataFrame(rng.normal(size=(100_000, NUMBERS)).round(4)).add_prefix("x")
        for number in range(CATEGORIES):
            frame[f"c{number}"] = rng.choice(list("abcdefghij"), len(frame))
        frame["target"] = frame.x0 * frame.x1 + (frame.c0 == "a") > 0
        frame.to_csv(folder / "table.csv", mode="a", header=not start, index=False)
    settings = f"train.batch_size={BATCH}", "train.max_epochs=2", "runtime.progress=false"
    init = "init", "project", "--task=table", "--data=table.csv"
    measure([sys.executable, "-m", "stages", *init, *(f"--set={it}" for it in settings)], folder)
    cost = measure([sys.executable, "-m", "stages.table.convert"], folder / "project")
    print(f"{rows:,} rows: convert takes {cost}")
    return folder / "project"


def trained(root: Path) -> dict[str, float]:
    measure([sys.executable, "-m", "stages.train"], root)
    return json.loads((root / "metrics/train.json").read_bytes())


def bare_rate(root: Path) -> float:
    """With all rows in memory and in order, and no clipping, validation or checkpoints."""
    with contextlib.chdir(root):
        job = load_run()
        model, rows = job.new_model(), job.task.dataset("train")
        assert hasattr(rows, "batch")
        inputs, answers = rows.batch(range(len(rows)))
    optimizer, started = torch.optim.AdamW(model.parameters()), time.perf_counter()
    for batch in zip(inputs.split(BATCH), answers.split(BATCH), strict=True):
        total, count = job.task.loss(model, batch)
        optimizer.zero_grad()
        (total / count).backward()
        optimizer.step()
    return len(answers) / (time.perf_counter() - started)


def main() -> None:
    with TemporaryDirectory() as name:
        few, many = (project(Path(name, str(rows)), rows) for rows in (100_000, 1_000_000))
        small, large = (trained(root)["peak_memory_mb"] for root in (few, many))
        print(f"100,000 → 1,000,000 rows: training takes {small} → {large} MB")
        ratios = [trained(many)["samples_per_second"] / bare_rate(many) for _ in range(ROUNDS)]
        rounds = ", ".join(f"{it:.0%}" for it in ratios)
        print(f"train runs at {median(ratios):.0%} of a bare loop's rate ({rounds})")


if __name__ == "__main__":
    main()
