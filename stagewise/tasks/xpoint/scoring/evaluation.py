"""The network against the labels on whole test frames, clean and with two kinds of noise."""

import hashlib
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter
from torch import nn

from stagewise.core.console import warn
from stagewise.core.scores import Counts, Evaluation, add_up
from stagewise.core.splits import Twins
from stagewise.core.thresholds import best_threshold
from stagewise.tasks.xpoint.dataset.split import Labelled, LabelledSplit, read_split, twin_share
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import SPLIT
from stagewise.tasks.xpoint.field.points import Labels
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.matching import Tally, as_counts, f1, tally, tally_by_threshold
from stagewise.tasks.xpoint.model.method import Method
from stagewise.tasks.xpoint.scoring import plots
from stagewise.tasks.xpoint.scoring.metrics import (
    CLEAN,
    CLOSE,
    METRICS,
    NOISY,
    PIC,
    Evaluate,
    frame_under,
    pixel_counts,
    point_counts,
    reliability,
)
from stagewise.tasks.xpoint.scoring.rival import Choice, FinderRival

SMOOTHINGS = (0, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8, 11, 16)  # sigma, in cells


class XPointEvaluation(Evaluation):
    metrics = METRICS
    checksums = ("field_checksum", "label_checksum")
    baselines: Mapping[str, str] = {"f1": "finder_f1", "noisy.f1": "noisy.finder_f1"}

    def __init__(self, method: Method, model: nn.Module, options: Evaluate) -> None:
        self.method, self.model, self.options = method, model, options
        self.headline = options.main, "f1", "noisy.f1", "pic.f1"
        self.test = LabelledSplit("test")
        self.units, self.samples = list(self.test.units), len(self.test.labels)
        self.fingerprint = fingerprint(self.test.labels)
        if not any(len(points) for points in self.test.labels.values()):
            warn("the test split has no X-points, so only false alarms can be counted")
        valid_units, test_units = read_split(SPLIT, "valid"), read_split(SPLIT, "test")
        self.twins = Twins(twin_share(valid_units), twin_share(test_units))

        self.threshold, self.smoothing = method.facts["threshold"], _best_smoothing(options)
        self.chosen = {"threshold": self.threshold, "noisy.finder_sigma": self.smoothing}
        self.rival = FinderRival(self.test, options) if options.rival else None

    def score(self, unit: str) -> Counts:
        return add_up([self._score_frame(case) for case in self.test.frames(unit)])

    def _score_frame(self, case: Labelled) -> Counts:
        grid, true, radius = case.frame.grid, case.points, self.options.radius
        counts: dict[str, object] = {"frames": 1, **checksums(case)}
        detections = {}
        for condition in (CLEAN, NOISY, PIC):
            frame = frame_under(condition, case, self.options)
            detections[condition] = found = self.method.detect(self.model, frame)
            points, scored = found.points(self.threshold), (found.candidates, found.scores)
            counts |= point_counts(condition, points, true, grid, radius)
            counts[f"{condition}curve"] = tally_by_threshold(*scored, true, grid, radius)
            if condition == CLEAN:
                counts |= pixel_counts(points, true, grid)
            else:
                counts |= as_counts(f"{condition}close_", tally(points, true, grid, CLOSE))
                counts[f"{condition}reliability"] = reliability(*scored, true, grid, radius)
            if condition != PIC:
                baseline = smoothed_finder(frame, self.smoothing if condition == NOISY else 0)
                counts |= as_counts(f"{condition}finder_", tally(baseline, true, grid, radius))
        total, count = self.method.test_loss(case, detections[CLEAN], detections[NOISY])
        return {**counts, "loss_sum": total, "loss_count": count}

    def draw(self, totals: Counts, folder: Path) -> None:
        share = f"{self.options.noise:.0%}"
        titles = {CLEAN: "clean", NOISY: f"{share} noise", PIC: f"{share} synthetic PIC noise"}
        plots.precision_recall(totals, titles, self.threshold, folder)
        plots.reliability(totals, titles, self.options.radius, folder / "reliability.png")

        case = deque(self.test.frames(self.units[0]), maxlen=1).pop()  # its latest frame
        clean, noisy = case.frame, frame_under(PIC, case, self.options)
        panels = {}
        for condition, frame in (CLEAN, clean), (PIC, noisy):
            points = self.method.detect(self.model, frame).points(self.threshold)
            panels[f"Network, {titles[condition]}"] = frame, points
        if self.rival:
            choice = Choice(self.chosen["rival.pic.denoise"], self.chosen["rival.pic.min_depth"])
            panels["Best filter and finder, the same noise"] = noisy, choice.points(noisy)
        plots.outcomes(clean, case.points, panels, self.options.radius, folder / "frame.png")


def smoothed_finder(frame: Frame, sigma: float) -> Array:
    """Run the baseline, which is the classical finder after Gaussian smoothing."""
    bx = gaussian_filter(frame.bx, sigma, mode=frame.grid.filter_modes)
    by = gaussian_filter(frame.by, sigma, mode=frame.grid.filter_modes)
    return frame.unmasked(find_nulls(bx, by, frame.grid)["X"])


def _best_smoothing(options: Evaluate) -> float:
    """Tune the baseline on noisy validation frames."""

    def tallies(case: Labelled) -> list[Tally]:
        frame = frame_under(NOISY, case, options)
        return [
            tally(smoothed_finder(frame, sigma), case.points, frame.grid, options.radius)
            for sigma in SMOOTHINGS
        ]

    totals = np.sum(list(LabelledSplit("valid").map(tallies)), axis=0)
    return best_threshold(SMOOTHINGS, f1(totals), near=0)


def checksums(case: Labelled) -> dict[str, float]:
    """Sum the field and the points with smooth weights, so that rounding barely moves the sums."""
    frame, shape = case.frame, case.frame.grid.shape

    def weight(i: Array, j: Array) -> Array:
        return 3 + np.sin(2 * np.pi * i / shape[0] + 1) + np.sin(4 * np.pi * j / shape[1] + 2)

    weights = weight(*np.indices(shape, dtype=float, sparse=True))
    return {
        "field_checksum": float(np.mean(weights * np.abs(frame.bx + 2 * frame.by))),
        "label_checksum": float(weight(*case.points.T).sum()),
    }


def fingerprint(labels: Labels) -> str:
    """Hash the frames' names and their X-points' cells."""
    digest = hashlib.sha256()
    for key, points in labels.items():
        cells = sorted(np.floor(points + 0.25).astype(int).tolist())
        digest.update(repr((key, cells)).encode())
    return digest.hexdigest()[:16]
