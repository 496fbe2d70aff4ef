"""The network against the labels on whole test frames, clean and noisy, beside the finder."""

import hashlib
from collections import deque
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from stages.console import warn
from stages.engine.scores import Counts, Evaluation, add_up
from stages.xpoint.dataset.features import noisy_field
from stages.xpoint.dataset.labelled import Labelled, LabelledSplit
from stages.xpoint.field.frame import Array
from stages.xpoint.field.points import Labels
from stages.xpoint.model.detect import Detection, detect
from stages.xpoint.model.matching import f1, named, tally, tally_by_threshold
from stages.xpoint.model.targets import LOSSES, target
from stages.xpoint.model.unet import UNet
from stages.xpoint.scoring import metrics, plots
from stages.xpoint.scoring.metrics import METRICS, SMOOTHINGS, Evaluate, smoothed_finder


class XPointEvaluation(Evaluation):
    metrics = METRICS
    headline = ("f1", "noisy.f1", "noisy.finder_f1")
    checksums = ("field_checksum", "label_checksum")

    def __init__(self, model: UNet, threshold: float, options: Evaluate) -> None:
        self.model, self.settings, self.threshold = model, model.settings, threshold
        self.options = options
        self.test = LabelledSplit("test")
        self.units, self.samples = list(self.test.units), len(self.test.labels)
        self.fingerprint = fingerprint(self.test.labels)
        if not any(map(len, self.test.labels.values())):
            warn("the test split has no X-points, so only false alarms can be counted")
        self.smoothing = self._best_smoothing()
        self.chosen = {"threshold": threshold, "noisy.finder_sigma": self.smoothing}

    def score(self, unit: str) -> Counts:
        return add_up([self._score_frame(case) for case in self.test.frames(unit)])

    def draw(self, totals: Counts, folder: Path) -> None:
        titles = {"": "clean", "noisy_": f"{self.options.noise:.0%} noise"}
        plots.precision_recall(totals, titles, self.threshold, folder)
        case = deque(self.test.frames(self.units[0]), maxlen=1).pop()  # its latest frame
        frame, fields = case.frame, self._fields(case)
        panels = {}
        for prefix, (bx, by) in fields.items():
            points = detect(self.model, bx, by, frame.grid).points(self.threshold)
            panels[f"Network, {titles[prefix]}"] = fields[prefix], points
        baseline = smoothed_finder(bx, by, frame.grid, self.smoothing)
        panels[f"Smoothed finder, {titles['noisy_']}"] = fields["noisy_"], baseline
        plots.outcomes(frame, case.points, panels, self.options.radius, folder / "frame.png")

    def _fields(self, case: Labelled) -> dict[str, Array]:
        """Return the clean and the noisy B as (2, nx, ny), by the prefix of their counts."""
        bx, by, options = case.frame.bx, case.frame.by, self.options
        return {
            "": np.stack([bx, by]),
            "noisy_": noisy_field(bx, by, options.noise, case.rng(), options.noise_length),
        }

    def _score_frame(self, case: Labelled) -> Counts:
        grid, true, radius = case.frame.grid, case.points, self.options.radius
        counts: dict[str, object] = {"frames": 1, **checksums(case)}
        for prefix, (bx, by) in self._fields(case).items():
            found = detect(self.model, bx, by, grid)
            points = found.points(self.threshold)
            baseline = smoothed_finder(bx, by, grid, self.smoothing if prefix else 0)
            counts |= metrics.point_counts(prefix, points, true, grid, radius)
            counts |= named(f"{prefix}finder_", tally(baseline, true, grid, radius))
            curve = tally_by_threshold(found.candidates, found.scores, true, grid, radius)
            counts[f"{prefix}curve"] = curve
            if not prefix:
                counts |= {**metrics.pixel_counts(points, true, grid), **self._loss(found, case)}
        return counts

    def _loss(self, found: Detection, case: Labelled) -> Counts:
        pictures = found.logits, target(case.points, case.frame.grid, self.settings)
        total, count = LOSSES[self.settings.target](*(torch.from_numpy(p)[None] for p in pictures))
        return {"loss_sum": float(total), "loss_count": count}

    def _best_smoothing(self) -> float:
        def tallies(case: Labelled) -> NDArray[np.int_]:
            (bx, by), grid = self._fields(case)["noisy_"], case.frame.grid
            found = (smoothed_finder(bx, by, grid, sigma) for sigma in SMOOTHINGS)
            return np.array([tally(it, case.points, grid, self.options.radius) for it in found])

        totals = np.sum(list(LabelledSplit("valid").map(tallies)), axis=0)
        return float(SMOOTHINGS[f1(totals).argmax()])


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
        digest.update(repr((key, sorted(np.floor(points + 0.25).astype(int).tolist()))).encode())
    return digest.hexdigest()[:16]
