"""Where each stage's output lands."""

from pathlib import Path

SIMULATED = Path("data/simulated")
TRAJECTORIES = Path("data/trajectories")
METADATA = "metadata.json"


def store_of(split: str, folder: Path = TRAJECTORIES) -> Path:
    return folder / f"{split}.h5"
