"""What the X-point stages hand to one another; dvc.yaml names the same paths."""

from pathlib import Path

SIMULATED = Path("data/simulated")
LINK = Path("data/source")  # to a folder of the user's
FRAMES = Path("data/frames.h5")
RECORDS = Path("data/records.jsonl")
USER_POINTS = Path("data/points")
LABELS = Path("data/labels")
SPLIT = Path("data/split.json")
PATCHES = Path("data/patches.h5")
