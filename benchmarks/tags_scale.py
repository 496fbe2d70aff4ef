"""With 30,000 labels: a training step against 0.3.0's, and each stage's time and memory."""

import shutil
import sys
from pathlib import Path

from benchmarks.measuring import (
    PREPARATION,
    ROUNDS,
    Cost,
    change,
    measure,
    middle,
    new_project,
    scratch,
    stage,
    trained,
)

STAGES = (*(f"tags.{name}" for name in PREPARATION["tags"]), "train", "evaluate")
RELEASE = "48329f0"  # the commit of 0.3.0


def project(root: Path, documents: int) -> Path:
    settings = {"simulate.documents": documents, "simulate.labels": 30_000, "train.max_steps": 50}
    return new_project(root, "tags", settings)


def costs(root: Path, documents: int) -> dict[str, Cost]:
    project(root, documents)
    return {name: stage(root, name) for name in STAGES}


def compare_steps(folder: Path) -> None:
    """Train each version with its own defaults, and today's at the old width too."""
    (release := folder / "release").mkdir()
    archive = release / "code.tar"
    measure(["git", "archive", "--output", archive, RELEASE, "stages"], Path(__file__).parents[1])
    measure(["tar", "--extract", "--file", archive], release)
    # A project is made by the `stages` that lies beside it, if there is one.
    old, new = (project(it, 100_000) for it in (release / "old", folder / "new"))
    for root in (old, new):
        change(root, {"train.max_steps": 200, "train.trainer_kwargs": {"limit_val_batches": 1}})
        for name in STAGES[:-2]:
            stage(root, name)
    change(wide := shutil.copytree(new, folder / "wide"), {"model.width": 256})
    rates = [[trained(it)["samples_per_second"] for it in (old, new, wide)] for _ in range(ROUNDS)]
    for place, name in enumerate(("by default", "at width 256"), 1):
        print(f"a step {name}: {middle([it[place] / it[0] for it in rates])} times as fast")


def main() -> None:
    with scratch() as folder:
        compare_steps(folder)
        few, many = (costs(folder / str(count), count) for count in (100_000, 1_000_000))
        for name in STAGES:
            print(f"{name}: {few[name]} → {many[name]}")
        for name in ("tags.convert", "tags.tokenize"):
            command = "taskset", "--cpu-list", "0", sys.executable, "-m", f"stages.{name}"
            alone = measure(command, folder / "1000000")
            print(f"{name}: {alone.seconds / many[name].seconds:.2f} times as fast as on one core")


if __name__ == "__main__":
    main()
