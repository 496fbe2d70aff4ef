"""What is counted on a test frame, and how the counts make the metrics."""

import numpy as np
from pydantic import Field
from scipy.ndimage import gaussian_filter

from stages.engine.scores import LOSS, Counts, Ratio
from stages.params import Section
from stages.xpoint.field.frame import Array, Grid
from stages.xpoint.labels.finder import find_nulls
from stages.xpoint.model.matching import RADIUS, match, named, share
from stages.xpoint.model.targets import masks

MASK_SIZE = 9
SMOOTHINGS = (0, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 11, 16)  # sigma, in cells


class Evaluate(Section):
    radius: float = Field(RADIUS, gt=0, description="Cells within which a point counts as found.")
    noise: float = Field(
        0.15, ge=0, description="Noise on B for the `noisy` metrics, as a share of B's rms."
    )
    noise_length: float = Field(
        0, ge=0, le=8, description="Sigma in cells that smooths that noise; 0 leaves it white."
    )


def _point_metrics(group: str, prefix: str) -> dict[str, Ratio]:
    return {
        f"{group}f1": share(prefix, 2, "false_alarms", "misses"),
        f"{group}precision": share(prefix, 1, "false_alarms"),
        f"{group}recall": share(prefix, 1, "misses"),
        f"{group}position_error": Ratio({f"{prefix}distance": 1}, {f"{prefix}hits": 1}, "lower"),
        f"{group}finder_f1": share(f"{prefix}finder_", 2, "false_alarms", "misses"),
    }


METRICS = {
    **_point_metrics("", ""),
    "pixel_f1": share("pixel_", 2, "false_alarms", "misses"),
    "iou": share("pixel_", 1, "false_alarms", "misses"),
    "loss": LOSS,
    **_point_metrics("noisy.", "noisy_"),
}


def point_counts(prefix: str, found: Array, true: Array, grid: Grid, radius: float) -> Counts:
    pairs = match(found, true, grid, radius)
    distances = np.linalg.norm(grid.offsets(found[pairs[:, 0]], true[pairs[:, 1]]), axis=1)
    tally = np.array([len(pairs), len(found) - len(pairs), len(true) - len(pairs)])
    return {**named(prefix, tally), f"{prefix}distance": float(distances.sum())}


def pixel_counts(found: Array, true: Array, grid: Grid) -> Counts:
    ours, theirs = (masks(points, grid, MASK_SIZE) > 0 for points in (found, true))
    return named("pixel_", np.sum([ours & theirs, ours & ~theirs, ~ours & theirs], axis=(1, 2)))


def smoothed_finder(bx: Array, by: Array, grid: Grid, sigma: float) -> Array:
    """Run the baseline, which is the classical finder after Gaussian smoothing."""
    bx, by = (gaussian_filter(component, sigma, mode=grid.filter_modes) for component in (bx, by))
    return find_nulls(bx, by, grid)["X"]
