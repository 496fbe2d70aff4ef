"""The network against the labels on whole test frames, clean and with two kinds of noise."""

import hashlib
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stagewise.core.console import warn
from stagewise.core.scores import Counts, Evaluation, add_up
from stagewise.tasks.xpoint.dataset.split import Labelled, LabelledSplit, read_split, twin_shares
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import SPLIT
from stagewise.tasks.xpoint.field.physics import rms
from stagewise.tasks.xpoint.field.points import Labels
from stagewise.tasks.xpoint.model.marking import Detection, detect
from stagewise.tasks.xpoint.model.matching import f1, named, tally, tally_by_threshold
from stagewise.tasks.xpoint.model.restorer import Restorer, weak_field_weights
from stagewise.tasks.xpoint.model.restoring import locate
from stagewise.tasks.xpoint.model.unet import LOSSES, UNet, target
from stagewise.tasks.xpoint.scoring import metrics, plots
from stagewise.tasks.xpoint.scoring.metrics import (
    CLOSE,
    CONDITIONS,
    METRICS,
    SMOOTHINGS,
    Evaluate,
    smoothed_finder,
    with_noise,
)
from stagewise.tasks.xpoint.scoring.rival import Choice, FinderRival


class XPointEvaluation(Evaluation):
    metrics = METRICS
    checksums = ("field_checksum", "label_checksum")
    baselines: Mapping[str, str] = {"f1": "finder_f1", "noisy.f1": "noisy.finder_f1"}

    def __init__(self, model: UNet | Restorer, facts: Mapping[str, Any], options: Evaluate) -> None:
        self.model, self.facts, self.threshold = model, facts, facts["threshold"]
        self.options, self.headline = options, (options.main, "f1", "noisy.f1", "pic.f1")
        self.test = LabelledSplit("test")
        self.units, self.samples = list(self.test.units), len(self.test.labels)
        self.fingerprint = fingerprint(self.test.labels)
        if not any(map(len, self.test.labels.values())):
            warn("the test split has no X-points, so only false alarms can be counted")
        self.twins = twin_shares(read_split(SPLIT, "valid"), read_split(SPLIT, "test"))
        self.smoothing = self._best_smoothing()
        self.chosen = {"threshold": self.threshold, "noisy.finder_sigma": self.smoothing}
        self.rival = FinderRival(self.test, options) if options.rival else None

    def score(self, unit: str) -> Counts:
        return add_up([self._score_frame(case) for case in self.test.frames(unit)])

    def draw(self, totals: Counts, folder: Path) -> None:
        share = f"{self.options.noise:.0%}"
        titles = {"": "clean", "noisy_": f"{share} noise", "pic_": f"{share} synthetic PIC noise"}
        plots.precision_recall(totals, titles, self.threshold, folder)
        plots.reliability(totals, titles, self.options.radius, folder / "reliability.png")

        case = deque(self.test.frames(self.units[0]), maxlen=1).pop()  # its latest frame
        clean, noisy = case.frame, with_noise(case, "pic_", self.options)
        panels = {
            f"Network, {titles[prefix]}": (frame, self._detect(frame).points(self.threshold))
            for prefix, frame in (("", clean), ("pic_", noisy))
        }
        if self.rival:
            choice = Choice(self.chosen["rival.pic.denoise"], self.chosen["rival.pic.min_depth"])
            panels["Best filter and finder, the same noise"] = noisy, choice.points(noisy)
        plots.outcomes(clean, case.points, panels, self.options.radius, folder / "frame.png")

    def _detect(self, frame: Frame) -> Detection:
        if isinstance(self.model, UNet):
            marks = detect(self.model, frame.bx, frame.by, frame.grid)
            rows = frame.unmasked(np.column_stack([marks.candidates, marks.scores]))
            return Detection(marks.picture, rows[:, :2], rows[:, 2])
        restored, points = locate(self.model, self.facts, frame, "X", None)
        return Detection(
            np.stack([restored.bx, restored.by]), points["X"][:, :2], points["X"][:, 2]
        )

    def _score_frame(self, case: Labelled) -> Counts:
        grid, true, radius = case.frame.grid, case.points, self.options.radius
        counts: dict[str, object] = {"frames": 1, **checksums(case)}
        detections = {}
        for prefix in CONDITIONS:
            frame = with_noise(case, prefix, self.options)
            found = detections[prefix] = self._detect(frame)
            points, scored = found.points(self.threshold), (found.candidates, found.scores)
            counts |= metrics.point_counts(prefix, points, true, grid, radius)
            counts[f"{prefix}curve"] = tally_by_threshold(*scored, true, grid, radius)
            if prefix:
                counts |= named(f"{prefix}close_", tally(points, true, grid, CLOSE))
                counts[f"{prefix}reliability"] = metrics.reliability(*scored, true, grid, radius)
            else:
                counts |= metrics.pixel_counts(points, true, grid)
            if prefix != "pic_":
                plain = smoothed_finder(frame, self.smoothing if prefix else 0)
                counts |= named(f"{prefix}finder_", tally(plain, true, grid, radius))
        return {**counts, **self._loss(detections, case)}

    def _loss(self, detections: Mapping[str, Detection], case: Labelled) -> Counts:
        """Take the training loss of marks on the clean frame, or the error of a restored B."""
        if isinstance(self.model, UNet):
            settings = self.model.settings
            pictures = detections[""].picture, target(case.points, case.frame.grid, settings)
            total, count = LOSSES[settings.target](*(torch.from_numpy(p)[None] for p in pictures))
            return {"loss_sum": float(total), "loss_count": count}
        unit = rms(case.frame.bx, case.frame.by) or 1
        clean = np.stack([case.frame.bx, case.frame.by]) / unit
        errors = np.hypot(*(detections["noisy_"].picture / unit - clean))
        weights = weak_field_weights(torch.from_numpy(clean)).numpy()
        return {"loss_sum": float(np.average(errors, weights=weights)), "loss_count": 1}

    def _best_smoothing(self) -> float:
        def tallies(case: Labelled) -> NDArray[np.int_]:
            frame = with_noise(case, "noisy_", self.options)
            found = (smoothed_finder(frame, it) for it in SMOOTHINGS)
            return np.array(
                [tally(it, case.points, frame.grid, self.options.radius) for it in found]
            )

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
