"""The table task's time and memory on many synthetic rows, and on many columns."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.measuring import ROUNDS, middle, new_project, scratch, stage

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


def compare_shapes(folder: Path, category_every: int | None) -> None:
    """Convert two million cells as 2,000 columns, and as 20."""
    rng, roots = np.random.default_rng(0), []
    for columns in (2000, 20):
        frame = pd.DataFrame(rng.normal(size=(2_000_000 // columns, columns)).round(4))
        for name in frame.columns[::category_every] if category_every else ():
            frame[name] = rng.choice(list("abcdefghij"), len(frame))
        frame = frame.add_prefix("x").copy().assign(target=rng.integers(2, size=len(frame)))
        frame.to_csv(source := folder / f"{columns}-{category_every}.csv", index=False)
        roots.append(new_project(source.with_suffix(""), "table", {"convert.source": source}))
    rounds = [[stage(root, "table.convert") for root in roots] for _ in range(ROUNDS)]
    wide, narrow = np.array([[it.seconds * it.cores for it in pair] for pair in rounds]).T
    print(
        f"{f'a category in {category_every}' if category_every else 'numbers alone'}: wide takes "
        f"{np.median(wide):.1f} CPU-seconds, {middle((wide / narrow).tolist())} times narrow's"
    )


def main() -> None:
    with scratch() as folder:
        for category_every in (None, 4):
            compare_shapes(folder, category_every)
        for rows in (100_000, 1_000_000):
            source = write_table(folder / f"{rows}.csv", rows)
            settings = {"convert.source": source, "train.batch_size": 4096, "train.max_epochs": 2}
            root = new_project(folder / str(rows), "table", settings)
            for name in ("table.convert", "train"):
                print(f"{rows:,} rows, {name}: {stage(root, name)}")


if __name__ == "__main__":
    main()
