"""What is counted on a test frame, and how the counts make the metrics."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from pydantic import Field

from stagewise.core.parallel import threaded_map
from stagewise.core.scores import LOSS, Counts, Judging, Ratio, add_up
from stagewise.core.thresholds import best_threshold
from stagewise.tasks.xpoint.augmentation import PARTICLE_IN_CELL, noisy_field
from stagewise.tasks.xpoint.dataset import Labelled, LabelledSplit
from stagewise.tasks.xpoint.field.frame import Array, Frame, Grid, rms, with_field
from stagewise.tasks.xpoint.labels.denoising import Denoiser, denoised
from stagewise.tasks.xpoint.labels.depth import DEPTHS, depths
from stagewise.tasks.xpoint.labels.finder import nulls_of
from stagewise.tasks.xpoint.labels.options import Denoise
from stagewise.tasks.xpoint.model.marking import masks
from stagewise.tasks.xpoint.model.matching import (
    RADIUS,
    Tally,
    as_counts,
    f1,
    f1_metric,
    hit_share,
    is_hit,
    match,
    tally,
    tally_by_threshold,
)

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


WIDTHS = (2 ** (np.arange(41) / 5)).round(2)  # cells
PATIENCE = 2  # widths tried beyond the best, on either side

Case = tuple[Frame, Array]  # a frame as it is given, and its true X-points
Setting = TypeVar("Setting")


@dataclass(frozen=True)
class Choice:
    denoise: Denoise
    min_depth: float

    def points(self, frame: Frame) -> Array:
        frame = denoised(frame, self.denoise)
        nulls = nulls_of(frame)["X"]
        return nulls[_depth_of(frame, nulls) >= self.min_depth] if self.min_depth else nulls


class FinderRival:
    name = "find with its best --denoise and --min-depth"
    metrics: Sequence[str] = ("f1", "noisy.f1", "noisy.f1_within_2", "pic.f1", "pic.f1_within_2")

    def __init__(self, test: LabelledSplit, options: Evaluate) -> None:
        self.test, self.options = test, options
        self.settings: Mapping[str, Any] = options.model_dump(exclude={"main"})
        self.choices: dict[str, Choice] = {}  # by the prefix of the counts

    def fit(self) -> dict[str, Any]:
        valid = list(LabelledSplit("valid").sample())
        chosen: dict[str, Any] = {}
        for condition, group in METRIC_GROUPS.items():
            cases = [(frame_under(condition, case, self.options), case.points) for case in valid]
            radii = self._radii(condition)
            self.choices.update(zip(radii, best_choices(cases, [*radii.values()]), strict=True))
            chosen[f"{group}denoise"] = self.choices[condition].denoise
            chosen[f"{group}min_depth"] = self.choices[condition].min_depth
        return {**chosen, "frames_tuned_on": len(valid)}

    def score(self, unit: str) -> Counts:
        return add_up([self._score_frame(case) for case in self.test.frames(unit)])

    def _score_frame(self, case: Labelled) -> Counts:
        counts: dict[str, int] = {}
        for condition in METRIC_GROUPS:
            frame = frame_under(condition, case, self.options)
            for prefix, radius in self._radii(condition).items():
                found = self.choices[prefix].points(frame)
                counts |= as_counts(prefix, tally(found, case.points, frame.grid, radius))
        return counts

    def _radii(self, condition: str) -> dict[str, float]:
        """List the radii that a condition is scored with, by the prefix of their counts."""
        radii = {condition: self.options.radius}
        if condition != CLEAN:
            radii[f"{condition}close_"] = CLOSE
        return radii


def best_choices(cases: Sequence[Case], radii: Sequence[float]) -> list[Choice]:
    """Choose the denoising and the least depth with the best F1, for each radius."""
    frames = [frame for frame, _ in cases]
    at_once = frames[0].grid.frames_at_once
    denoisers: list[Denoiser] = []  # made only if the frames need a filter

    def quality(denoise: Denoise) -> Array:
        """Compute F1 as [radius, depth]."""

        def tallies(index: int) -> list[Tally]:
            frame, true = cases[index]
            if denoise:
                frame = denoisers[index].denoised(denoise)
            nulls = nulls_of(frame)["X"]
            depth = _depth_of(frame, nulls)
            return [
                tally_by_threshold(nulls, depth, true, frame.grid, radius, DEPTHS)
                for radius in radii
            ]

        return f1(np.sum(list(threaded_map(tallies, range(len(cases)), at_once)), axis=0))

    tried: dict[Denoise, Array] = {0: quality(0)}
    is_perfect = tried[0].max(axis=1).min() == 1
    if not is_perfect:
        denoisers += threaded_map(Denoiser, frames, at_once)
        tried["auto"] = quality("auto")
        tried |= _search_widths(quality, _nearest_to_auto(denoisers[:5]))
    return [
        Choice(denoise, best_threshold(DEPTHS, tried[denoise][row], near=0))
        for row, denoise in enumerate(_winners(tried))
    ]


def _search_widths(quality: Callable[[Denoise], Array], start: int) -> dict[Denoise, Array]:
    """Try WIDTHS outwards from the index `start`, until none near a radius's best is left."""
    tried: dict[int, Array] = {}
    waiting = {start}
    while waiting:
        for index in waiting:
            tried[index] = quality(float(WIDTHS[index]))
        near: set[int] = set()
        for best in _winners(tried):
            near.update(range(best - PATIENCE, best + PATIENCE + 1))
        waiting = near & (set(range(len(WIDTHS))) - tried.keys())
    return {float(WIDTHS[index]): tried[index] for index in sorted(tried)}


def _winners(tried: Mapping[Setting, Array]) -> list[Setting]:
    """Pick for each radius the first setting that reaches the highest F1, at any depth."""
    settings = list(tried)
    best_f1 = np.max(list(tried.values()), axis=-1)  # [setting, radius]
    return [settings[index] for index in best_f1.argmax(axis=0)]


def _nearest_to_auto(denoisers: Sequence[Denoiser]) -> int:
    floors = [denoiser.floor for denoiser in denoisers]
    widths = [np.pi / floor.cutoffs.mean() if floor else 1 for floor in floors]
    return int(np.abs(WIDTHS - np.median(widths)).argmin())


def _depth_of(frame: Frame, x_points: Array) -> Array:
    return depths(frame, {"X": x_points})["X"][:, 0]
