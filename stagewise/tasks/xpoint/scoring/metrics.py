"""What is counted on a test frame, and how the counts make the metrics."""

import numpy as np
from pydantic import Field

from stagewise.core.scores import LOSS, Counts, Judging, Ratio
from stagewise.tasks.xpoint.dataset.augmentation import PARTICLE_IN_CELL, noisy_field
from stagewise.tasks.xpoint.dataset.split import Labelled
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid
from stagewise.tasks.xpoint.field.physics import rms, with_field
from stagewise.tasks.xpoint.model.matching import (
    RADIUS,
    as_counts,
    f1_metric,
    hit_share,
    is_hit,
    match,
)
from stagewise.tasks.xpoint.model.unet import masks

# Each frame is scored under three conditions, known by the prefix of their counts.
CLEAN, NOISY, PIC = "", "noisy_", "pic_"
METRIC_GROUPS = {CLEAN: "", NOISY: "noisy.", PIC: "pic."}
CLOSE = 2.0  # cells
MASK_SIZE = 9
SCORE_BINS = 10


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


def _point_metrics(condition: str) -> dict[str, Ratio]:
    group = METRIC_GROUPS[condition]
    mean_distance = Ratio({f"{condition}distance": 1}, {f"{condition}hits": 1}, "lower")
    return {
        f"{group}f1": f1_metric(condition),
        f"{group}precision": hit_share(condition, "false_alarms"),
        f"{group}recall": hit_share(condition, "misses"),
        f"{group}position_error": mean_distance,
    }


METRICS = {
    **_point_metrics(CLEAN),
    "finder_f1": f1_metric("finder_"),
    "pixel_f1": f1_metric("pixel_"),
    "iou": hit_share("pixel_", "false_alarms", "misses"),
    "loss": LOSS,
    **_point_metrics(NOISY),
    "noisy.f1_within_2": f1_metric("noisy_close_"),
    "noisy.finder_f1": f1_metric("noisy_finder_"),
    **_point_metrics(PIC),
    "pic.f1_within_2": f1_metric("pic_close_"),
}


def frame_under(condition: str, case: Labelled, options: Evaluate) -> Frame:
    """Give the frame the noise of that condition, which is the same for every model."""
    frame, share = case.frame, options.noise
    if condition == CLEAN or not share:
        return frame
    if condition == NOISY:
        field = noisy_field(frame.bx, frame.by, share, case.rng(), options.noise_length)
        return with_field(frame, field)
    noise = PARTICLE_IN_CELL.draw(frame.grid, case.rng().spawn(1)[0])
    return case.with_noise(np.float32(share * rms(frame.bx, frame.by) / rms(noise)) * noise)


def point_counts(prefix: str, found: Array, true: Array, grid: Grid, radius: float) -> Counts:
    """Count hits, false alarms and misses, and sum the hits' distances from their labels."""
    pairs = match(found, true, grid, radius)
    distances = np.linalg.norm(grid.offsets(found[pairs[:, 0]], true[pairs[:, 1]]), axis=1)
    tally = np.array([len(pairs), len(found) - len(pairs), len(true) - len(pairs)])
    return {**as_counts(prefix, tally), f"{prefix}distance": float(distances.sum())}


def pixel_counts(found: Array, true: Array, grid: Grid) -> Counts:
    """Count the cells by whether squares around the found and the true points cover them."""
    marked, wanted = masks(found, grid, MASK_SIZE) > 0, masks(true, grid, MASK_SIZE) > 0
    outcomes = marked & wanted, marked & ~wanted, ~marked & wanted
    return as_counts("pixel_", np.sum(outcomes, axis=(1, 2)))


def reliability(found: Array, scores: Array, true: Array, grid: Grid, radius: float) -> Array:
    """Sum, in bins of the score, the points, their scores and the hits: (3, bins)."""
    bins = (scores * SCORE_BINS).astype(int).clip(max=SCORE_BINS - 1)
    summands = np.ones(len(bins)), scores, is_hit(found, true, grid, radius)
    return np.array([np.bincount(bins, values, SCORE_BINS) for values in summands])
