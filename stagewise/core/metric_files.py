"""The small files that git tracks, so that any two commits can be compared."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from stagewise.core.files import Format

FOLDER = Path("metrics")
TRAINING = FOLDER / "train.json"
EPOCHS = FOLDER / "loss.csv"
STEPS = FOLDER / "steps.csv"
METRICS = FOLDER / "eval.json"
UNITS = FOLDER / "units.csv"
SCHEMA = FOLDER / "schema.json"
PLOTS = FOLDER / "plots"
PRIVATE = FOLDER / "private"  # the one that it does not track: samples, and their names
SAMPLES = PRIVATE / "samples.csv"
RIVAL, RIVALS = "rival.", "rival_"  # before the names of its metrics, and of its counts
BASELINE = "baseline."
TWINS = "twins."
SCHEMA_FORMAT = Format("stagewise.schema", 1)

# Whether tracked files have samples and their names: none, only synthetic ones, or the user's.
Disclosure = Literal["hidden", "synthetic", "shown"]


def names_digest(units: Iterable[str]) -> str:
    """Hash the units' names all together, so that a guess at one name cannot be checked."""
    return hashlib.sha256(json.dumps(sorted(map(str, units))).encode()).hexdigest()[:16]
