"""The small files that git tracks, so that any two commits can be compared."""

from pathlib import Path

from stages.formats.files.versions import Format

FOLDER = Path("metrics")
TRAINING = FOLDER / "train.json"
EPOCHS = FOLDER / "loss.csv"
STEPS = FOLDER / "steps.csv"
METRICS = FOLDER / "eval.json"
UNITS = FOLDER / "units.csv"
SCHEMA = FOLDER / "schema.json"
PLOTS = FOLDER / "plots"
SCHEMA_FORMAT = Format("stagewise.schema", 1)
