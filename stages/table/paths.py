"""Where each stage's output lands."""

from pathlib import Path

SIMULATED = Path("data/simulated.csv")
ROWS = Path("data/rows")
