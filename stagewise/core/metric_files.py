"""The small files that git tracks, so that any two commits can be compared."""

from pathlib import Path

from stagewise.core.files import Format

FOLDER = Path("metrics")
TRAINING = FOLDER / "train.json"
EPOCHS = FOLDER / "loss.csv"
STEPS = FOLDER / "steps.csv"
METRICS = FOLDER / "eval.json"
UNITS = FOLDER / "units.csv"
SCHEMA = FOLDER / "schema.json"
PLOTS = FOLDER / "plots"
RIVAL, RIVALS = "rival.", "rival_"  # before the names of its metrics, and of its counts
BASELINE = "baseline."
TWINS = "twins."
SCHEMA_FORMAT = Format("stagewise.schema", 1)
