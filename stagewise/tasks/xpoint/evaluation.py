"""The network against the labels on whole test frames, clean and with two kinds of noise."""

import hashlib
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.ndimage import gaussian_filter
from torch import nn

from stagewise.core.console import warn
from stagewise.core.metric_files import RIVALS
from stagewise.core.scores import Counts, Evaluation, add_up
from stagewise.core.splits import Twins
from stagewise.core.thresholds import best_threshold
from stagewise.io.figures import chart, save_figure
from stagewise.io.tables import save_table
from stagewise.tasks.xpoint import drawing
from stagewise.tasks.xpoint.dataset import Labelled, LabelledSplit, read_split, twin_share
from stagewise.tasks.xpoint.field.frame import Array, Frame
from stagewise.tasks.xpoint.field.paths import SPLIT
from stagewise.tasks.xpoint.field.points import Labels
from stagewise.tasks.xpoint.labels.depth import depths
from stagewise.tasks.xpoint.labels.finder import find_nulls
from stagewise.tasks.xpoint.model.matching import (
    OUTCOMES,
    THRESHOLDS,
    Tally,
    as_counts,
    f1,
    match,
    tally,
    tally_by_threshold,
)
from stagewise.tasks.xpoint.model.method import Method
from stagewise.tasks.xpoint.scoring import (
    CLEAN,
    CLOSE,
    METRICS,
    NOISY,
    PIC,
    Choice,
    Evaluate,
    FinderRival,
    frame_under,
    pixel_counts,
    point_counts,
    reliability,
)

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
        _draw_precision_recall(totals, titles, self.threshold, folder)
        _draw_reliability(totals, titles, self.options.radius, folder / "reliability.png")

        case = deque(self.test.frames(self.units[0]), maxlen=1).pop()  # its latest frame
        clean, noisy = case.frame, frame_under(PIC, case, self.options)
        panels = {}
        for condition, frame in (CLEAN, clean), (PIC, noisy):
            points = self.method.detect(self.model, frame).points(self.threshold)
            panels[f"Network, {titles[condition]}"] = frame, points
        if self.rival:
            choice = Choice(self.chosen["rival.pic.denoise"], self.chosen["rival.pic.min_depth"])
            panels["Best filter and finder, the same noise"] = noisy, choice.points(noisy)
        _draw_outcomes(clean, case.points, panels, self.options.radius, folder / "frame.png")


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


SMALLEST_OUTCOME = 5  # a mark, in points
COLOURS = "C0", "C1", "C2"
FEWEST_POINTS = 5  # in a bin of scores, for it to be drawn


def _draw_outcomes(
    frame: Frame, true: Array, panels: dict[str, tuple[Frame, Array]], radius: float, path: Path
) -> None:
    """Draw hits, misses and false alarms. `panels` has a frame and its points, by title."""
    figure, all_axes = drawing.field_figure(frame, len(panels))
    marks = drawing.Marks(true, depths(frame, {"X": true})["X"][:, 0])
    sizes = drawing.by_depth(marks.depths).clip(SMALLEST_OUTCOME)
    keys = []
    for axes, (title, (seen, found)) in zip(all_axes, panels.items(), strict=True):
        drawing.draw_field(axes, frame, seen.jz, drawing.colour_range(frame))
        hits, their_labels = match(found, true, frame.grid, radius).T
        misses = np.delete(np.arange(len(true)), their_labels)
        false_alarms = np.delete(found, hits, axis=0)
        keys = [
            drawing.mark(axes, frame, found[hits], sizes[their_labels], "hit", "x", "black"),
            drawing.mark(axes, frame, true[misses], sizes[misses], "miss", "s", "#0040ff"),
            drawing.mark(axes, frame, false_alarms, 8, "false alarm", "^", "#e00000"),
        ]
        axes.set_title(f"{title}\n{len(hits)} hit, {len(misses)} missed, {len(false_alarms)} false")
    keys.append(drawing.draw_separatrices(all_axes[0], frame, true[marks.deep]))
    drawing.colour_bar(all_axes)
    caption = (
        f"Test frame {drawing.frame_title(frame)}. Lines: ψ of the clean field. Colour: Jz as "
        "seen. Hits and misses grow with depth."
    )
    figure.suptitle(caption, fontsize="medium", parse_math=False, wrap=True)
    figure.legend(handles=keys, loc="outside lower center", ncols=4, frameon=False)
    save_figure(figure, path)


def _draw_precision_recall(
    totals: Counts, titles: dict[str, str], threshold: float, folder: Path
) -> None:
    """Save a curve for each condition in `titles`, as a picture and as a table for `dvc plots`."""
    columns: dict[str, Array] = {"threshold": THRESHOLDS}
    heading = f"X-points on the test frames; dots: threshold {threshold:g}"
    with chart(folder / "precision_recall.png", (6, 5.4), heading) as axes:
        for (condition, title), colour in zip(titles.items(), COLOURS, strict=True):
            precision, recall = _precision_and_recall(totals[f"{condition}curve"])
            columns |= {f"{condition}precision": precision, f"{condition}recall": recall}
            axes.plot(recall, precision, color=colour, label=f"network, {title}")
            chosen = np.isclose(THRESHOLDS, threshold)
            axes.plot(recall[chosen], precision[chosen], "o", color=colour, mec="white", zorder=3)
            if f"{RIVALS}hits" in totals:
                rival = np.array([totals[RIVALS + condition + outcome] for outcome in OUTCOMES])
                precision, recall = _precision_and_recall(rival)
                label = f"rival, {title}"
                axes.plot(recall, precision, "*", color=colour, markersize=12, label=label)
        axes.set(xlabel="recall", ylabel="precision")
        axes.legend(loc="lower left")
    rows = np.column_stack(list(columns.values())).tolist()
    save_table(folder / "precision_recall.csv", list(columns), rows)


def _draw_reliability(totals: Counts, titles: dict[str, str], radius: float, path: Path) -> None:
    """Draw how many of the points with a score are hits, with one standard error."""
    with chart(path, (6, 5.4), "Is a score a probability? X-points on the test frames") as axes:
        axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
        for (condition, title), colour in zip(titles.items(), COLOURS, strict=True):
            sums = totals.get(f"{condition}reliability")
            if sums is None:
                continue
            points, scores, hits = sums[:, sums[0] >= FEWEST_POINTS]
            error = np.sqrt((hits + 1) * (points - hits + 1) / (points + 2) ** 3)
            label = f"{title}, {sums[0].sum():,.0f} points"
            axes.errorbar(scores / points, hits / points, error, fmt="o-", c=colour, label=label)
        axes.set(xlabel="mean score", ylabel=f"share within {radius:g} cells of a true point")
        axes.legend(loc="upper left")


def _precision_and_recall(tallies: Array) -> tuple[Array, Array]:
    hits, false_alarms, misses = tallies.T
    with np.errstate(invalid="ignore"):
        return hits / (hits + false_alarms), hits / (hits + misses)
