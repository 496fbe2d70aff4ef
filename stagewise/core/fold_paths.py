"""Where a fold's files lie. Its stages are the project's own, run with a variable that names it."""

import os
from pathlib import Path

VARIABLE = "STAGEWISE_FOLD"
FOLD = os.environ.get(VARIABLE, "")  # empty in the stages of the project's own model
FOLDERS = Path("data/folds")
TEST = "test"  # in each of those: what the fold's test counted, and its samples
COUNTS = "counts.json"


def in_fold(path: Path, fold: object = FOLD) -> Path:
    """Give the place of a file that each fold makes anew."""
    return FOLDERS / str(fold) / path.name if str(fold) else path
