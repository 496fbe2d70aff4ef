"""The table task's time and memory on 100,000 and 1,000,000 synthetic rows."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import new_project, scratch, stage

NUMBERS, CATEGORIES = 28, 4


def write_table(path: Path, rows: int) -> Path:
    rng = np.random.default_rng(0)
    for start in range(0, rows, 100_000):
        frame = pd.DataFrame(rng.normal(size=(100_000, NUMBERS)).round(4)).add_prefix("x")
        for number in range(CATEGORIES):
            frame[f"c{number}"] = rng.choice(list("abcdefghij"), len(frame))
        frame["target"] = frame.x0 * frame.x1 + (frame.c0 == "a") > 0
        frame.to_csv(path, mode="a", header=not start, index=False)
    return path


def main() -> None:
    with scratch() as folder:
        for rows in (100_000, 1_000_000):
            source = write_table(folder / f"{rows}.csv", rows)
            settings = {"convert.source": source, "train.batch_size": 4096, "train.max_epochs": 2}
            root = new_project(folder / str(rows), "table", settings)
            for name in ("table.convert", "train"):
                print(f"{rows:,} rows, {name}: {stage(root, name)}")


if __name__ == "__main__":
    main()
