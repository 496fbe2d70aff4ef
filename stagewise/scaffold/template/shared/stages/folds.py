"""Pool the tests of all folds, as if they were one test of all the data."""

import os
import subprocess
import sys

from stagewise import run, say
from stagewise.core import params
from stagewise.core.files import write_text
from stagewise.core.fold_paths import FOLD, VARIABLE
from stagewise.core.metric_files import POOLED


def pool(folds: list[int]) -> None:
    # These import torch, which a project without folds need not wait for.
    from stagewise.evaluation.folds import save_pooled
    from stagewise.training.model_file import MODEL, predicting

    with predicting(MODEL, "cpu") as trained:
        save_pooled(trained.task.evaluation(trained.model), folds)


def main() -> None:
    folds = params.load_project().folds
    if not folds:
        write_text(POOLED, "{}\n")
        say("folds: none")
    elif FOLD:
        pool(folds)
    else:
        # The first fold's evaluation defines the metrics, so this goes on within that fold. DVC
        # sees what that reads through the fold's own stages.
        variables = os.environ | {VARIABLE: str(folds[0])}
        variables.pop("DVC_STAGE", None)
        sys.exit(subprocess.call([sys.executable, "-m", "stages.folds"], env=variables))


if __name__ == "__main__":
    run(main)
