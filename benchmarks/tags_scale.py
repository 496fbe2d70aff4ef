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


def settings(documents: int) -> dict[str, int]:
    return {"simulate.documents": documents, "simulate.labels": 30_000, "train.max_steps": 50}


def released_project(folder: Path, documents: int) -> Path:
    """Make a project with the code of 0.3.0, which copies itself into it."""
    folder.mkdir()
    archive = folder / "code.tar"
    measure(["git", "archive", "--output", archive, RELEASE, "stages"], Path(__file__).parents[1])
    measure(["tar", "--extract", "--file", archive], folder)
    assignments = [f"--set={key}={value}" for key, value in settings(documents).items()]
    measure([sys.executable, "-m", "stages", "init", "old", "--task=tags", *assignments], folder)
    return folder / "old"


def costs(root: Path, documents: int) -> dict[str, Cost]:
    new_project(root, "tags", settings(documents))
    return {name: stage(root, name) for name in STAGES}


def compare_steps(folder: Path) -> None:
    """Train each version with its own defaults, and today's at the old width too."""
    old = released_project(folder / "release", 100_000)
    new = new_project(folder / "new", "tags", settings(100_000))
    for root in (old, new):
        change(root, {"train.max_steps": 200, "train.trainer_kwargs": {"limit_val_batches": 1}})
        for name in STAGES[:-2]:
            stage(root, name)
    wide = shutil.copytree(new, folder / "wide")
    change(wide, {"model.width": 256})
    ratios: dict[str, list[float]] = {"by default": [], "at width 256": []}
    for _ in range(ROUNDS):
        released_rate = trained(old)["samples_per_second"]
        for name, root in zip(ratios, (new, wide), strict=True):
            ratios[name].append(trained(root)["samples_per_second"] / released_rate)
    for name, values in ratios.items():
        print(f"a step {name}: {middle(values)} times as fast")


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
