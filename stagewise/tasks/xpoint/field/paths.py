"""What the X-point stages hand to one another; dvc.yaml names the same paths."""

from pathlib import Path

from stagewise.core.fold_paths import in_fold

SIMULATED = Path("data/simulated")
LINK = Path("data/source")  # to a folder of the user's
FRAMES = Path("data/frames.h5")
RECORDS = Path("data/records.jsonl")
USER_POINTS = Path("data/points")
LABELS = Path("data/labels")
SPLIT = in_fold(Path("data/split.json"))
PATCHES = in_fold(Path("data/patches.h5"))
