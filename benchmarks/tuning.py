"""Twenty trials on the Telco table against their own training time. Needs STAGEWISE_TEST_DATA."""

import os
import sys
from pathlib import Path

import pandas as pd

from benchmarks.measuring import STAGEWISE, measure, new_project, scratch

TELCO = Path(os.environ["STAGEWISE_TEST_DATA"]).resolve() / "tables/telco.csv.gz"


def main() -> None:
    with scratch() as folder:
        settings = {"convert.source": TELCO, "convert.target": "Churn"}
        root = new_project(folder / "project", "table", settings)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        measure([sys.executable, "-m", "dvc", "repro", "convert"], root, PATH=path)
        command = [*STAGEWISE, "tune", "--trials=20", "--out=trials.csv"]
        search = measure([*command, "--no-experiment"], root).seconds
        # Run again, it finds every trial done, and so takes a start-up.
        start_up = measure([*command, "--no-experiment"], root).seconds
        experiment = measure(command, root).seconds - start_up
        trials = pd.read_csv(root / "trials.csv")
    training, beyond = trials.seconds.sum(), search - start_up
    print(
        f"{len(trials)} trials, {(trials.state == 'pruned').sum()} of them pruned, train for "
        f"{training:.0f} s. Beyond a start-up of {start_up:.0f} s, the search takes "
        f"{beyond / training:.2f} times that, and with its experiment of {experiment:.0f} s, "
        f"{(beyond + experiment) / training:.2f} times"
    )


if __name__ == "__main__":
    main()
