"""Each tags stage's time and memory on 100,000 and 1,000,000 synthetic documents."""

import sys
from pathlib import Path

from benchmarks.measuring import PREPARATION, Cost, measure, new_project, scratch, stage

STAGES = (*(f"tags.{name}" for name in PREPARATION["tags"]), "train", "evaluate")


def costs(root: Path, documents: int) -> dict[str, Cost]:
    settings = {"simulate.documents": documents, "simulate.labels": 30_000, "train.max_steps": 50}
    new_project(root, "tags", settings)
    return {name: stage(root, name) for name in STAGES}


def main() -> None:
    with scratch() as folder:
        few, many = (costs(folder / str(count), count) for count in (100_000, 1_000_000))
        for name in STAGES:
            print(f"{name}: {few[name]} → {many[name]}")
        for name in ("tags.convert", "tags.tokenize"):
            command = "taskset", "--cpu-list", "0", sys.executable, "-m", f"stages.{name}"
            alone = measure(command, folder / "1000000")
            print(f"{name}: {alone.seconds / many[name].seconds:.2f} times as fast as on one core")


if __name__ == "__main__":
    main()
