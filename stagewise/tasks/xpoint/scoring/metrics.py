"""What is counted on a test frame, and how the counts make the metrics."""

import numpy as np
from pydantic import Field
from scipy.ndimage import gaussian_filter

from stagewise.core.scores import LOSS, Counts, Judging, Ratio
from stagewise.tasks.xpoint.dataset.augmentation import PARTICLE_IN_CELL, noisy_field
from stagewise.tasks.xpoint.dataset.split import Labelled
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.physics import rms, with_field
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.matching import RADIUS, is_hit, match, named, share
from stagewise.tasks.xpoint.model.unet import masks

CONDITIONS = {"": "", "noisy_": "noisy.", "pic_": "pic."}  # before the counts, and the metrics
CLOSE = 2.0  # cells
MASK_SIZE = 9
SCORE_BINS = 10
SMOOTHINGS = (0, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 11, 16)  # sigma, in cells


class Evaluate(Judging):
    main: str = Field("noisy.f1", description=Judging.model_fields["main"].description)
    rival: bool = Field(True, description="Score the best classical method beside the model.")
    radius: float = Field(RADIUS, gt=0, description="Cells within which a point counts as found.")
    noise: float = Field(
        0.15,
        ge=0,
        description="Noise on B for the `noisy` and `pic` metrics, as a share of B's rms.",
    )
    noise_length: float = Field(
        0,
        ge=0,
        le=8,
        description="Sigma in cells that smooths the `noisy` noise; 0 leaves it white.",
    )


def _point_metrics(group: str, prefix: str) -> dict[str, Ratio]:
    return {
        f"{group}f1": share(prefix, 2, "false_alarms", "misses"),
        f"{group}precision": share(prefix, 1, "false_alarms"),
        f"{group}recall": share(prefix, 1, "misses"),
        f"{group}position_error": Ratio({f"{prefix}distance": 1}, {f"{prefix}hits": 1}, "lower"),
    }


METRICS = {
    **_point_metrics("", ""),
    "finder_f1": share("finder_", 2, "false_alarms", "misses"),
    "pixel_f1": share("pixel_", 2, "false_alarms", "misses"),
    "iou": share("pixel_", 1, "false_alarms", "misses"),
    "loss": LOSS,
    **_point_metrics("noisy.", "noisy_"),
    "noisy.f1_within_2": share("noisy_close_", 2, "false_alarms", "misses"),
    "noisy.finder_f1": share("noisy_finder_", 2, "false_alarms", "misses"),
    **_point_metrics("pic.", "pic_"),
    "pic.f1_within_2": share("pic_close_", 2, "false_alarms", "misses"),
}


def with_noise(case: Labelled, prefix: str, options: Evaluate) -> Frame:
    """Give the frame the noise of one of CONDITIONS."""
    frame, share = case.frame, options.noise
    if not prefix or not share:
        return frame
    if prefix == "noisy_":
        field = noisy_field(frame.bx, frame.by, share, case.rng(), options.noise_length)
        return with_field(frame, field)
    noise = PARTICLE_IN_CELL.draw(frame.grid, case.rng().spawn(1)[0])
    return case.with_noise(np.float32(share * rms(frame.bx, frame.by) / rms(noise)) * noise)


def point_counts(prefix: str, found: Array, true: Array, grid: Grid, radius: float) -> Counts:
    pairs = match(found, true, grid, radius)
    distances = np.linalg.norm(grid.offsets(found[pairs[:, 0]], true[pairs[:, 1]]), axis=1)
    tally = np.array([len(pairs), len(found) - len(pairs), len(true) - len(pairs)])
    return {**named(prefix, tally), f"{prefix}distance": float(distances.sum())}


def pixel_counts(found: Array, true: Array, grid: Grid) -> Counts:
    ours, theirs = (masks(points, grid, MASK_SIZE) > 0 for points in (found, true))
    return named("pixel_", np.sum([ours & theirs, ours & ~theirs, ~ours & theirs], axis=(1, 2)))


def reliability(found: Array, scores: Array, true: Array, grid: Grid, radius: float) -> Array:
    """Sum, in bins of the score, the points, their scores and the hits: (3, bins)."""
    bins = (scores * SCORE_BINS).astype(int).clip(max=SCORE_BINS - 1)
    summed = np.ones(len(bins)), scores, is_hit(found, true, grid, radius)
    return np.array([np.bincount(bins, it, SCORE_BINS) for it in summed])


def smoothed_finder(frame: Frame, sigma: float) -> Array:
    """Run the baseline, which is the classical finder after Gaussian smoothing."""
    modes = frame.grid.filter_modes
    bx, by = (gaussian_filter(component, sigma, mode=modes) for component in (frame.bx, frame.by))
    return frame.unmasked(find_nulls(bx, by, frame.grid)["X"])
