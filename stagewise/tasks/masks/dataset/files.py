"""What the stages hand to one another; dvc.yaml names the same paths."""

from pathlib import Path

from stagewise.core.files import Format
from stagewise.io.images.pixels.store import PictureStore
from stagewise.io.tables import saved_rows

SIMULATED, PICTURES = Path("data/simulated"), PictureStore(Path("data/pictures.h5"))
SPLIT, PATCHES = Path("data/split.csv"), Path("data/patches.json")
PATCHES_FORMAT = Format("stagewise.windows", 1)


def members(split: str) -> dict[int, dict[str, str]]:
    """Read the `name` and the `unit` of a split's pictures, by their numbers in the store."""
    with SPLIT.open(encoding="utf-8", newline="") as stream:
        return {n: row for n, row in enumerate(saved_rows(stream)) if row["split"] == split}
