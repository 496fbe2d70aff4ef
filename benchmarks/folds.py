"""The time of a first `dvc repro` with five folds, over that of one without, for each task.

The data are each task's synthetic ones. Name tasks to measure only those.
"""

import sys

from benchmarks.measuring import PREPARATION, measure, new_project, scratch


def main() -> None:
    for task in sys.argv[1:] or PREPARATION:
        costs = []
        for folds in ([], [0, 1, 2, 3, 4]):
            with scratch() as folder:
                root = new_project(folder / "project", task, {"folds": folds})
                costs.append(measure([sys.executable, "-m", "dvc", "repro"], root))
        one, five = costs
        work = five.seconds * five.cores / (one.seconds * one.cores)
        print(f"{task}: {one}; with folds {five.seconds / one.seconds:.1f} times as long,", end=" ")
        print(f"and {work:.1f} times the CPU time", flush=True)


if __name__ == "__main__":
    main()
